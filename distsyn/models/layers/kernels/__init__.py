"""Triton kernels for GPUs, and the run-time check that decides whether a layer may use them.

The modules that define kernels import Triton, so import them only inside a function that `is_usable` guards or calls.
"""

from collections.abc import Callable, Hashable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from distsyn.console import log

MIN_COMPUTE_CAPABILITY = (8, 0)
MAX_RELATIVE_ERROR = 0.05  # Several times the rounding error of bf16.

_failed_devices: set[torch.device] = set()


class Comparison(NamedTuple):
    """One random input's result through a kernel and through PyTorch's operators."""

    kernel_output: Tensor
    reference_output: Tensor
    leaves: list[Tensor]  # Their gradients are compared too.


def is_usable(device: torch.device, dtype: torch.dtype, compare: Callable[..., Comparison], *sizes: Hashable) -> bool:
    """Return whether a kernel runs on `device` and matches PyTorch's operators. The first failure is logged.

    Args:
        device: Any device.
        dtype: The dtype of the kernel's products.
        compare: Runs the kernel and the reference. It is called once, as `compare(device, *sizes)`.
        sizes: The layer's sizes, for which the kernel is compiled.
    """
    if device.type != "cuda" or device.index != torch.cuda.current_device():  # Triton launches on the current device.
        return False
    return _check_kernel(device, dtype, compare, sizes)


@cache
def _check_kernel(
    device: torch.device, dtype: torch.dtype, compare: Callable[..., Comparison], sizes: tuple[Hashable, ...]
) -> bool:
    if device in _failed_devices:
        return False
    try:
        _validate_device(device)
        # The caller may be in inference mode or inside an activation checkpoint, and must keep its random state.
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach),
            torch.random.fork_rng([device] if device.type == "cuda" else []),
        ):
            with torch.autocast(device.type, dtype, enabled=dtype.itemsize == 2, cache_enabled=False):
                comparison = compare(device, *sizes)
            with torch.autocast(device.type, enabled=False):
                _validate_comparison(comparison)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton raises unrelated types for a missing compiler, header file or driver library.
        _failed_devices.add(device)
        reason = str(error).partition("\n")[0]
        log.warning("Using PyTorch's slower LSTM and softmax operators instead of the Triton kernels: %s", reason)
        return False
    return True


def _validate_device(device: torch.device) -> None:
    if torch.version.hip or torch.cuda.get_device_capability(device) < MIN_COMPUTE_CAPABILITY:
        raise RuntimeError(f"{torch.cuda.get_device_name(device)} lacks CUDA compute capability 8.0")


def _validate_comparison(comparison: Comparison) -> None:
    outputs = [comparison.kernel_output.float(), comparison.reference_output.float()]
    grad_output = torch.randn_like(outputs[0])
    results = [[output, *torch.autograd.grad(output, comparison.leaves, grad_output)] for output in outputs]
    for actual, expected in zip(*results, strict=True):
        relative_error = ((actual - expected).norm() / expected.norm()).item()
        if not relative_error < MAX_RELATIVE_ERROR:  # NaN fails too.
            raise RuntimeError(f"a kernel's result has a relative error of {relative_error:.2g}")
