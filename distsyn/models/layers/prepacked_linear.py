"""A linear layer for inference, whose weight is cast to 16 bits once instead of by autocast in every call."""

import torch
from torch import Tensor, nn

TYPICAL_ROW_COUNT = 2048  # oneDNN chooses the weight's layout for an input of this many rows.


class PrepackedLinear(nn.Module):
    """On a CPU with bf16, the weight is also stored in oneDNN's blocked layout, through torch's private operators.

    Args:
        layer: The layer to replace.
        dtype: The 16-bit type of the weight, the bias and the output.
    """

    def __init__(self, layer: nn.Linear, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype
        self.weight = layer.weight.detach().to(dtype)
        self.bias = None if layer.bias is None else layer.bias.detach().to(dtype)
        uses_onednn = self.weight.is_cpu and dtype == torch.bfloat16 and torch.backends.mkldnn.is_available()
        if uses_onednn and torch.ops.mkldnn._is_mkldnn_bf16_supported():
            self.weight = torch.ops.mkldnn._reorder_linear_weight(self.weight, TYPICAL_ROW_COUNT)

    def forward(self, inputs: Tensor) -> Tensor:
        inputs = inputs.to(self.dtype)
        if self.weight.is_mkldnn:
            return torch.ops.mkldnn._linear_pointwise(inputs, self.weight, self.bias, "none", [], "")
        return nn.functional.linear(inputs, self.weight, self.bias)
