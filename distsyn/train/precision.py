"""Selects the mixed precision dtype. Parameters always stay in fp32."""

import torch

from distsyn.errors import UserError
from distsyn.train.config import Precision

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def has_native_bf16(device: torch.device) -> bool:
    """Whether `device` has bf16 instructions. Emulated bf16 is many times slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    if not (capabilities.get("avx512_bf16") or capabilities.get("amx_bf16")):
        return False
    return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())  # False under ONEDNN_MAX_CPU_ISA=AVX2.


def select_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    """Return the autocast dtype for `precision`. `auto` selects the fastest dtype that `device` supports."""
    if precision == "auto":
        if has_native_bf16(device):
            return torch.bfloat16
        return torch.float16 if device.type == "cuda" else torch.float32
    if precision == "bf16" and device.type == "cuda" and not has_native_bf16(device):
        raise UserError(f"{torch.cuda.get_device_name(device)} does not support bf16. Set train.precision=auto.")
    return DTYPES[precision]


def format_dtype(dtype: torch.dtype) -> str:
    """Return the name of `dtype` without its module, such as `bfloat16`."""
    return str(dtype).removeprefix("torch.")


def create_autocast_context(dtype: torch.dtype, device: torch.device) -> torch.autocast:
    """Return a context that autocasts to `dtype` on `device`, or disables autocast if `dtype` is fp32."""
    if dtype == torch.float32:
        return torch.autocast(device.type, enabled=False)
    return torch.autocast(device.type, dtype)
