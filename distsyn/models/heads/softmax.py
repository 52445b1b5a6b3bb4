"""Cross-entropy and softmax over large vocabularies. N is rows."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from distsyn.data.batch import upload_array
from distsyn.models.layers import kernels

CUTOFFS = (2000, 10_000, 50_000, 200_000)
MIN_CLUSTER_DIM = 32
CPU_BLOCK_SIZE = 2**18  # This many logits stay in a core's cache.


class _BlockwiseCrossEntropy(torch.autograd.Function):
    """Computes the loss and its gradient together, in blocks of rows, without an fp32 copy of all the logits."""

    @staticmethod
    def forward(context: Any, logits: Tensor, labels: Tensor) -> Tensor:
        grad_logits = torch.empty_like(logits)
        label_log_probabilities = []
        block_rows = max(1, CPU_BLOCK_SIZE // logits.shape[1])
        blocks = zip(*(rows.split(block_rows) for rows in (logits, labels[:, None], grad_logits)), strict=True)
        for block_logits, block_labels, block_gradient in blocks:
            log_probabilities = block_logits.log_softmax(1, dtype=torch.float32)
            selected = log_probabilities.gather(1, block_labels)
            label_log_probabilities.append(selected)
            block_gradient.copy_(log_probabilities.softmax(1).scatter_(1, block_labels, selected.expm1()))
        context.save_for_backward(grad_logits)
        return -torch.cat(label_log_probabilities).sum()

    @staticmethod
    def backward(context: Any, *grad_outputs: Tensor) -> Any:
        (grad_logits,) = context.saved_tensors
        return grad_logits.mul_(grad_outputs[0]), None


def _run_kernel(logits: Tensor, labels: Tensor) -> Tensor:
    from distsyn.models.layers.kernels.cross_entropy import FusedCrossEntropy

    return FusedCrossEntropy.apply(logits.contiguous(), labels.contiguous())


def _compare_kernel(device: torch.device, dtype: torch.dtype) -> kernels.Comparison:
    logits = torch.randn(8, 8000, device=device, requires_grad=True)
    labels = torch.randint(8000, [8], device=device)
    reference_loss = nn.functional.cross_entropy(logits, labels, reduction="sum")
    return kernels.Comparison(_run_kernel(logits.to(dtype), labels), reference_loss, [logits])


def sum_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the cross-entropy of `logits` [N, classes] and class indices `labels` [N], summed over rows, in fp32."""
    if not torch.compiler.is_compiling():
        if kernels.is_usable(logits.device, logits.dtype, _compare_kernel, logits.dtype):
            return _run_kernel(logits, labels)
        if logits.is_cpu:
            return _BlockwiseCrossEntropy.apply(logits, labels)
    return nn.functional.cross_entropy(logits.float(), labels, reduction="sum")


class _Classification(NamedTuple):
    """One of an adaptive softmax's classifiers, applied to the rows that need it."""

    row_indices: Tensor
    logits: Tensor
    labels: Tensor


class AdaptiveSoftmax(nn.Module):
    """The adaptive softmax of Grave et al. (2017): a rare word is a cluster, then a word in a lower dimension.

    Unlike torch's module, it runs every cluster on every batch, as ZeRO requires, and never waits for the device.

    Args:
        input_size: The size of the states.
        vocab_size: The number of words. Word ids are in order of descending frequency.
    """

    def __init__(self, input_size: int, vocab_size: int) -> None:
        super().__init__()
        boundaries = [*(cutoff for cutoff in CUTOFFS if cutoff < vocab_size), vocab_size]
        self.shortlist_size = boundaries[0]
        self.cluster_ranges = list(pairwise(boundaries))
        self.head = nn.Linear(input_size, self.shortlist_size + len(self.cluster_ranges))
        self.tails = nn.ModuleList()
        for depth, (start_id, end_id) in enumerate(self.cluster_ranges, 1):
            cluster_dim = max(input_size // 2**depth, min(input_size, MIN_CLUSTER_DIM))
            projection = nn.Linear(input_size, cluster_dim, bias=False)
            self.tails.append(nn.Sequential(projection, nn.Linear(cluster_dim, end_id - start_id)))

    def _run_classifiers(self, states: Tensor, word_ids: np.ndarray) -> Iterator[_Classification]:
        """Yield each cluster's classification, and then the head's."""
        head_labels = word_ids.copy()
        for cluster_index, (tail, (start_id, end_id)) in enumerate(zip(self.tails, self.cluster_ranges, strict=True)):
            rows = np.flatnonzero((word_ids >= start_id) & (word_ids < end_id))
            head_labels[rows] = self.shortlist_size + cluster_index
            row_indices = upload_array(rows, states.device)
            labels = upload_array(word_ids[rows] - start_id, states.device)
            yield _Classification(row_indices, tail(states.index_select(0, row_indices)), labels)
        all_rows = torch.arange(len(word_ids), device=states.device)
        yield _Classification(all_rows, self.head(states), upload_array(head_labels, states.device))

    def forward(self, states: Tensor, word_ids: np.ndarray) -> Tensor:
        """Return the summed negative log-probability of `word_ids` [N], on the host, given `states` [N, input_size]."""
        losses = [sum_cross_entropy(logits, labels) for _, logits, labels in self._run_classifiers(states, word_ids)]
        return torch.stack(losses).sum()

    def compute_log_probabilities(self, states: Tensor, word_ids: Tensor) -> Tensor:
        """Return the log-probability of each of `word_ids` [N], for inference."""
        log_probabilities = torch.zeros(len(word_ids), device=states.device)
        for row_indices, logits, labels in self._run_classifiers(states, word_ids.cpu().numpy()):
            log_probabilities[row_indices] -= nn.functional.cross_entropy(logits.float(), labels, reduction="none")
        return log_probabilities
