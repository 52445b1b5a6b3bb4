"""Dropout that is fast on CPUs, where torch draws a double for every element."""

import numpy as np
import torch
from torch import Tensor, nn


def apply_dropout(values: Tensor, rate: float) -> Tensor:
    """Zero each element with probability `rate`, and scale the others by `1 / (1 - rate)`."""
    if rate == 0 or not values.is_cpu or torch.compiler.is_compiling():
        return nn.functional.dropout(values, rate)
    generator = np.random.SFC64(int(torch.randint(2**62, ())))  # Much faster than torch's generator, which seeds it.
    element_count = values.numel()
    random_bits = generator.random_raw((element_count + 3) // 4)  # Each 64-bit draw covers four elements.
    random_integers = torch.from_numpy(random_bits.view(np.int16))[:element_count].view(values.shape)
    keep_mask = random_integers >= int(rate * 2**16) - 2**15
    return values * keep_mask.view(torch.uint8).to(values.dtype).mul_(1 / (1 - rate))


class Dropout(nn.Dropout):
    """A replacement for `nn.Dropout` that calls `apply_dropout`."""

    def forward(self, values: Tensor) -> Tensor:
        return apply_dropout(values, self.p) if self.training else values
