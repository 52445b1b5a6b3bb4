"""The two terms of model FLOPs utilization (MFU): the FLOPs of a training step, and a GPU's published peak."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor, nn


class PeakTeraflops(NamedTuple):
    """Dense TFLOP/s from the vendor's data sheet."""

    half_precision: float  # Tensor cores in bf16 or fp16, with fp32 accumulation.
    single_precision: float  # Without TF32, which PyTorch's matrix products do not use by default.


# Keyed by a pattern for torch.cuda.get_device_name. The first match applies.
PEAK_TERAFLOPS = {
    "GB200": PeakTeraflops(2500, 80),
    "B200": PeakTeraflops(2250, 75),
    "H[12]00 NVL": PeakTeraflops(835, 60),
    "H[18]00 PCIe": PeakTeraflops(756, 51),
    "H100|H200|H800|GH200": PeakTeraflops(989, 67),
    "A100|A800": PeakTeraflops(312, 19.5),
    "A40": PeakTeraflops(149.7, 37.4),
    "A30": PeakTeraflops(165, 10.3),
    "A10": PeakTeraflops(125, 31.2),
    "L40S": PeakTeraflops(362, 91.6),
    "L40": PeakTeraflops(181, 90.5),
    "L4": PeakTeraflops(121, 30.3),
    "V100-PCIE": PeakTeraflops(112, 14),
    "V100": PeakTeraflops(125, 15.7),
    "T4": PeakTeraflops(65, 8.1),
    "RTX A6000": PeakTeraflops(154.8, 38.7),
    "RTX 4090$": PeakTeraflops(165.2, 82.6),
    "RTX 3090$": PeakTeraflops(71, 35.6),
}


def get_published_peak_flops(device_name: str, dtype: torch.dtype) -> float | None:
    """Return the peak FLOP/s of the GPU `device_name` in `dtype`, or None for an unlisted GPU or a MIG instance."""
    if "MIG" in device_name:
        return None
    for pattern, peak in PEAK_TERAFLOPS.items():
        if re.search(rf"\b({pattern})\b", device_name):
            return 1e12 * (peak.single_precision if dtype == torch.float32 else peak.half_precision)
    return None


@runtime_checkable
class ReportsFlops(Protocol):
    """A module that counts its FLOPs itself, which a compiled module or one that replays CUDA graphs must do.

    In each forward pass the module adds the forward and backward FLOPs of all its submodules to `training_flops`. It
    computes them from host integers, outside any compiled region, and excludes padding and recomputation.
    """

    training_flops: float


def _find_unreported_linear_layers(module: nn.Module) -> Iterator[nn.Linear]:
    if isinstance(module, ReportsFlops):
        return
    if isinstance(module, nn.Linear):
        yield module
    for child in module.children():
        yield from _find_unreported_linear_layers(child)


class FlopCounter:
    """Adds the training FLOPs of every forward pass of `model` to `flop_count`.

    Modules that implement ReportsFlops report their count. Linear layers outside them are counted by forward hooks.
    """

    def __init__(self, model: nn.Module) -> None:
        self.flop_count = 0.0
        self._reporting_modules = [module for module in model.modules() if isinstance(module, ReportsFlops)]
        self._is_in_forward = False  # Excludes what activation checkpointing recomputes in the backward pass.
        linear_layers = set(_find_unreported_linear_layers(model))
        self._hooks = [
            model.register_forward_pre_hook(self._start_forward),
            *(layer.register_forward_hook(self._count_linear_layer) for layer in linear_layers),
            model.register_forward_hook(self._finish_forward),
        ]

    def _start_forward(self, model: nn.Module, inputs: Any) -> None:
        self._is_in_forward = True
        for module in self._reporting_modules:
            module.training_flops = 0.0

    def _count_linear_layer(self, layer: nn.Linear, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if torch.compiler.is_compiling() or not self._is_in_forward:
            return
        matmul_count = 1 + inputs[0].requires_grad + layer.weight.requires_grad  # The output and each gradient.
        self.flop_count += 2 * matmul_count * inputs[0].numel() * layer.out_features

    def _finish_forward(self, model: nn.Module, inputs: Any, output: Any) -> None:
        self._is_in_forward = False
        self.flop_count += sum(module.training_flops for module in self._reporting_modules)

    def close(self) -> None:
        """Remove the hooks from the model."""
        for hook in self._hooks:
            hook.remove()
