"""ESIM's soft alignment of two sentences (Chen et al., 2017), over any encoder's word states.

W is words, N sentence pairs, L the longest sentence's length and D the state size.
"""

import numpy as np
import torch
from torch import Tensor, nn

from distsyn.data.batch import compute_offsets, upload_array
from distsyn.models.layers.lstm import RaggedBiLSTM
from distsyn.models.layers.lstm_routes import select_rows
from distsyn.models.pooling import reduce


class ESIM(nn.Module):
    """From the word states of N pairs, [W, D], to their logits, [N, label_count].

    Args:
        input_size: D.
        hidden_size: The hidden size of the composition BiLSTM and of the classifier.
        label_count: The number of classes.
    """

    def __init__(self, input_size: int, hidden_size: int, label_count: int) -> None:
        super().__init__()
        self.project = nn.Linear(4 * input_size, hidden_size)
        self.compose = RaggedBiLSTM(hidden_size, hidden_size)
        self.classify = nn.Sequential(
            nn.Linear(8 * hidden_size, hidden_size), nn.Tanh(), nn.Linear(hidden_size, label_count)
        )

    def forward(self, states: Tensor, lengths: list[int]) -> Tensor:
        """In `states` and `lengths`, each premise is followed by its hypothesis."""
        aligned = _align_pairs(states, lengths)
        enhanced = self.project(torch.cat([states, aligned, states - aligned, states * aligned], dim=1)).relu()
        composed = self.compose(enhanced, lengths)
        pooled = torch.cat([reduce(composed, "mean", lengths), reduce(composed, "max", lengths)], dim=1)
        return self.classify(pooled.view(len(lengths) // 2, -1))


def _align_pairs(states: Tensor, lengths: list[int]) -> Tensor:
    """For each word, return the attention-weighted mean of the other sentence's states, [W, D]."""
    columns = np.arange(max(lengths))
    is_word = columns < np.array(lengths)[:, None]  # [2N, L]
    padded_rows = np.where(is_word, compute_offsets(lengths)[:, None] + columns, 0)
    other_sentences = np.arange(len(lengths)) ^ 1
    queries = select_rows(states, padded_rows.ravel()).unflatten(0, is_word.shape)  # [2N, L, D]
    keys = select_rows(queries, other_sentences)
    is_padding = upload_array(~is_word[other_sentences, None], states.device)
    weights = (queries @ keys.mT).float().masked_fill(is_padding, -torch.inf).softmax(2)
    return select_rows((weights @ keys.float()).flatten(0, 1), np.flatnonzero(is_word))
