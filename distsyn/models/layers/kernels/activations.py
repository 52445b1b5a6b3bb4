"""Activation functions that Triton lacks."""

import triton
import triton.language as tl


@triton.jit
def compute_tanh(values: tl.tensor) -> tl.tensor:
    return 2 * tl.sigmoid(2 * values) - 1
