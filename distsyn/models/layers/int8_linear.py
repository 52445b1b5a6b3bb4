"""Matrix products in 8-bit integers, for inference on x86 processors. With AVX2 they are twice as fast as fp32.

Each row of the input is quantized by itself and the sums are exact, so its result does not depend on the other rows.
Shapes: W rows, D input features and F output features.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

MAX_LEVEL = 127
ZERO_POINT = 128  # oneDNN takes unsigned activations.
_ROUNDING_OFFSET = torch.tensor(ZERO_POINT + 0.5)
_CONVOLUTION_GEOMETRY = ([1, 1], [0, 0], [1, 1], 1)  # Stride, padding, dilation and group count.


class QuantizedRows(NamedTuple):
    """Represents `(levels - ZERO_POINT) * scales`."""

    levels: Tensor  # [W, D]; uint8
    scales: Tensor  # [W, 1]


def supports_int8(device: torch.device) -> bool:
    """Return whether oneDNN has optimized int8 kernels for `device`."""
    has_avx2 = bool(torch.cpu.get_capabilities().get("avx2"))
    return device.type == "cpu" and has_avx2 and torch.backends.mkldnn.is_available()


def quantize_unit_values(values: Tensor) -> Tensor:
    """Return the uint8 levels of `values` in [-1, 1], at the scale `1 / MAX_LEVEL`."""
    return _truncate_to_uint8(torch.add(_ROUNDING_OFFSET, values, alpha=MAX_LEVEL))


def quantize_rows(rows: Tensor) -> QuantizedRows:
    """Quantize `rows` [W, D], each at the scale of its largest magnitude."""
    scales = _compute_scales(rows.abs())
    return QuantizedRows(_truncate_to_uint8(torch.addcdiv(_ROUNDING_OFFSET, rows, scales)), scales)


def _truncate_to_uint8(values: Tensor) -> Tensor:
    return torch.from_numpy(values.numpy(force=True).astype(np.uint8))  # Six times as fast as torch's conversion.


def _compute_scales(magnitudes: Tensor) -> Tensor:
    return magnitudes.amax(1, keepdim=True).clamp(min=torch.finfo(torch.float32).eps) / MAX_LEVEL


class Int8Matrix:
    """A weight matrix in oneDNN's packed int8 layout.

    The product runs as a 1x1 convolution, because oneDNN's AVX2 matrix product packs the weight again in every call.

    Args:
        weight: [F, D].
        bias: [F], added to each product.
    """

    def __init__(self, weight: Tensor, bias: Tensor | float = 0.0) -> None:
        # Without VNNI, the products of two adjacent columns are summed in int16 with saturation. The sum fits if those
        # weights of the pair that have the same sign total at most 128, of which rounding may take 1.
        pairs = nn.functional.pad(weight, (0, weight.shape[1] % 2)).unflatten(1, (-1, 2))
        scales = _compute_scales(torch.maximum(pairs.abs().amax(2), pairs.sum(2).abs()))
        levels = (weight / scales).round()
        self.scales = scales.flatten()
        self.zero_points = torch.zeros(len(weight), dtype=torch.long)
        self.bias = bias - ZERO_POINT * levels.sum(1) * self.scales
        self.packed_weight = torch.ops.onednn.qconv_prepack(
            levels.to(torch.int8)[:, :, None, None], self.scales, 1.0, 0, *_CONVOLUTION_GEOMETRY, None
        )

    def multiply_levels(self, levels: Tensor) -> Tensor:
        """Return `(levels - ZERO_POINT) @ weight.T + bias` in fp32, for contiguous uint8 `levels` [W, D]."""
        row_count, column_count = levels.shape
        image = levels.view(1, 1, row_count, column_count).permute(0, 3, 1, 2)  # Channels last.
        operands = image, 1.0, 0, self.packed_weight, self.scales, self.zero_points, self.bias
        products = torch.ops.onednn.qconv_pointwise.default(
            *operands, *_CONVOLUTION_GEOMETRY, 1.0, 0, torch.float32, "none", [], ""
        )
        return products.permute(0, 2, 3, 1).view(row_count, -1)


class Int8Linear(nn.Module):
    """Replaces a linear layer with `weight` [F, D] and `bias` [F]."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        self.matrix = Int8Matrix(weight.detach())
        self.bias = torch.zeros(len(weight)) if bias is None else bias.detach()

    def forward(self, inputs: Tensor) -> Tensor:
        levels, scales = quantize_rows(inputs.flatten(0, -2).contiguous())
        products = self.matrix.multiply_levels(levels)
        return torch.addcmul(self.bias, products, scales, out=products).unflatten(0, inputs.shape[:-1])
