"""An output layer whose product stays on a GPU's fastest kernels at any vocabulary size."""

from torch import Tensor, nn
from torch.nn.functional import linear, pad

ALIGNMENT = 64


class AlignedLinear(nn.Linear):
    """Shares the parameters of `layer`. On a GPU, it pads the output size to a multiple of `ALIGNMENT` in each call."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__(layer.in_features, layer.out_features, device="meta")
        self.weight = layer.weight
        self.bias = layer.bias

    def forward(self, inputs: Tensor) -> Tensor:
        padding = -self.out_features % ALIGNMENT
        if not (inputs.is_cuda and padding):
            return super().forward(inputs)
        bias = None if self.bias is None else pad(self.bias, (0, padding))
        return linear(inputs, pad(self.weight, (0, 0, 0, padding)), bias)[..., : self.out_features]
