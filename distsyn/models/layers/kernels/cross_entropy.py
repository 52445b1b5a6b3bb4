"""Cross-entropy that reads 16-bit logits directly, without an fp32 copy of them."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK_SIZE = 4096
LAUNCH_OPTIONS = {"num_warps": 8, "enable_fp_fusion": True}


@triton.jit
def _compute_log_normalizers(
    logits: tl.tensor,
    labels: tl.tensor,
    log_normalizers: tl.tensor,
    losses: tl.tensor,
    class_count: tl.tensor,
    block_size: tl.constexpr,
) -> None:
    """Compute one row's log-sum-exp and loss in a single pass."""
    row = tl.program_id(0).to(tl.int64)
    row_logits = logits + row * class_count
    running_max = tl.full([], -1e30, tl.float32)
    running_sum = tl.full([], 0, tl.float32)
    for start in range(0, class_count, block_size):
        columns = start + tl.arange(0, block_size)
        values = tl.load(row_logits + columns, columns < class_count, float("-inf")).to(tl.float32)
        new_max = tl.maximum(running_max, tl.max(values))
        running_sum = running_sum * tl.exp(running_max - new_max) + tl.sum(tl.exp(values - new_max))
        running_max = new_max
    log_normalizer = running_max + tl.log(running_sum)
    tl.store(log_normalizers + row, log_normalizer)
    tl.store(losses + row, log_normalizer - tl.load(row_logits + tl.load(labels + row)).to(tl.float32))


@triton.jit
def _compute_logit_gradients(
    logits: tl.tensor,
    labels: tl.tensor,
    log_normalizers: tl.tensor,
    grad_loss: tl.tensor,
    grad_logits: tl.tensor,
    class_count: tl.tensor,
    block_size: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * block_size + tl.arange(0, block_size)
    offsets = row * class_count + columns
    values = tl.load(logits + offsets, columns < class_count, 0).to(tl.float32)
    probabilities = tl.exp(values - tl.load(log_normalizers + row))
    is_label = (columns == tl.load(labels + row)).to(tl.float32)
    tl.store(grad_logits + offsets, (probabilities - is_label) * tl.load(grad_loss), columns < class_count)


class FusedCrossEntropy(torch.autograd.Function):
    """The summed cross-entropy of contiguous logits [N, classes] and labels [N]."""

    @staticmethod
    def forward(context: Any, logits: Tensor, labels: Tensor) -> Tensor:
        row_count, class_count = logits.shape
        log_normalizers = logits.new_empty(row_count, dtype=torch.float32)
        losses = torch.empty_like(log_normalizers)
        _compute_log_normalizers[(row_count,)](
            logits, labels, log_normalizers, losses, class_count, BLOCK_SIZE, **LAUNCH_OPTIONS
        )
        context.save_for_backward(logits, labels, log_normalizers)
        return losses.sum()

    @staticmethod
    def backward(context: Any, *grad_outputs: Tensor) -> Any:
        logits, labels, log_normalizers = context.saved_tensors
        row_count, class_count = logits.shape
        grad_logits = torch.empty_like(logits)
        grid = (row_count, triton.cdiv(class_count, BLOCK_SIZE))
        _compute_logit_gradients[grid](
            logits, labels, log_normalizers, grad_outputs[0], grad_logits, class_count, BLOCK_SIZE, **LAUNCH_OPTIONS
        )
        return grad_logits, None
