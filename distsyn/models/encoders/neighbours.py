"""The communication model's local attention (eq. 20 to 22 and 24 to 26).

Side 0 is the sequence encoder and side 1 the tree encoder. W is words, D the state size and E attention edges.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from distsyn.data.batch import PackedWords, compute_positions, upload_array

SLOT_COUNT = 7
# The sequence states of the previous word, the word and the next word; then the tree states of the left dependents, the
# word, the right dependents and the head.
PREVIOUS, SEQUENCE, NEXT, LEFT, TREE, RIGHT, PARENT = range(SLOT_COUNT)
QUERY_SLOTS = (SEQUENCE, TREE)  # By side. A side does not attend to its query.


class AttentionEdges(NamedTuple):
    """The pairs of a word and a neighbour that one side attends to, sorted by word."""

    word_indices: Tensor  # [E]
    table_rows: Tensor  # [E]
    slot_indices: Tensor  # [E]; into the flattened [W, SLOT_COUNT] weights
    word_offsets: Tensor  # [W]; each word's first edge


class Neighbours:
    """Indexes each word's neighbours in a table of 4W rows.

    The table's four blocks are the sequence states, the tree states, and the mean tree state of each word's left
    dependents and of its right dependents.

    Args:
        words: The batch's trees.
    """

    def __init__(self, words: PackedWords) -> None:
        device = words.heads.device
        parents = words.host_heads - 1
        positions = compute_positions(words.lengths)
        word_count = len(parents)
        word_indices = np.arange(word_count)
        children = np.flatnonzero(parents >= 0)
        mean_rows = parents[children] + word_count * np.where(children < parents[children], 2, 3)
        dependent_counts = np.bincount(mean_rows, minlength=4 * word_count)
        self.child_rows = upload_array(children + word_count, device)
        self.mean_rows = upload_array(mean_rows, device)
        self.mean_weights = upload_array(1 / dependent_counts[mean_rows, None].astype(np.float32), device)

        slot_offsets = [-1, 0, 1, 2 * word_count, word_count, 3 * word_count, 0]
        table_rows = word_indices[:, None] + slot_offsets  # [W, SLOT_COUNT]
        table_rows[:, PARENT] = parents + word_count
        exists = np.ones_like(table_rows, bool)
        exists[:, PREVIOUS] = positions > 0
        exists[:, NEXT] = np.roll(positions, -1) > 0
        exists[:, [LEFT, RIGHT]] = dependent_counts[table_rows[:, [LEFT, RIGHT]]] > 0
        exists[:, PARENT] = parents >= 0
        self.edges = []
        for query_slot in QUERY_SLOTS:
            attended = exists & (np.arange(SLOT_COUNT) != query_slot)
            edge_words = attended.nonzero()[0]
            arrays = (edge_words, table_rows[attended], np.flatnonzero(attended), edge_words.searchsorted(word_indices))
            self.edges.append(AttentionEdges(*(upload_array(array, device) for array in arrays)))

    def build_table(self, states: Tensor) -> Tensor:
        """Extend the sequence states followed by the tree states, [2W, D], to the table, [4W, D]."""
        weighted_children = states.index_select(0, self.child_rows) * self.mean_weights.to(states.dtype)
        return torch.cat([states, torch.zeros_like(states)]).index_add_(0, self.mean_rows, weighted_children)


class AttentionOutput(NamedTuple):
    messages: Tensor  # [W, D]
    weights: Tensor  # [W, SLOT_COUNT]


class LocalAttention(nn.Module):
    """One side's additive attention over each word's neighbours.

    Args:
        state_size: D.
        hidden_size: The size of keys and queries.
        side: 0 for the sequence encoder, 1 for the tree encoder.
    """

    def __init__(self, state_size: int, hidden_size: int, side: int) -> None:
        super().__init__()
        self.side = side
        self.key = nn.Linear(state_size, hidden_size, bias=False)
        self.query = nn.Linear(state_size, hidden_size, bias=False)
        self.score = nn.Linear(hidden_size, 1, bias=False)

    def forward(self, states: Tensor, query_states: Tensor, values: Tensor, neighbours: Neighbours) -> AttentionOutput:
        """Attend to the neighbours. Each state is projected once, however many words attend to it.

        Args:
            states: [2W, D] the sequence states followed by the tree states.
            query_states: [W, D] this side's half of `states`.
            values: [4W, D] the table of `states`.
            neighbours: The batch's index.
        """
        edges = neighbours.edges[self.side]
        keys = neighbours.build_table(self.key(states).float()).index_select(0, edges.table_rows)
        queries = self.query(query_states).float().index_select(0, edges.word_indices)
        edge_scores = (keys + queries).tanh().mv(self.score.weight[0]).float()  # [E]
        scores = edge_scores.new_full([len(query_states) * SLOT_COUNT], -torch.inf)
        weights = scores.index_copy(0, edges.slot_indices, edge_scores).view(-1, SLOT_COUNT).softmax(1)
        edge_weights = weights.flatten().index_select(0, edges.slot_indices)
        messages = nn.functional.embedding_bag(
            edges.table_rows, values, edges.word_offsets, mode="sum", per_sample_weights=edge_weights
        )
        return AttentionOutput(messages, weights)
