"""Dozat and Manning's biaffine scorer: from word states to tags, heads and relations.

Shapes: W words, N sentences and L the longest sentence's length.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, leaky_relu

from distsyn.models.heads.spanning_tree import decode_spanning_trees
from distsyn.models.layers.attention import PackedLayout
from distsyn.models.layers.dropout import Dropout

MAX_DISTANCE = 24
IGNORE_INDEX = -100  # A label that adds nothing to the loss.


class TreeLabels(NamedTuple):
    heads: Tensor  # [W]; 1-based within the sentence, or 0 for ROOT
    relations: Tensor  # [W]; 0 is the root's relation
    tags: Tensor  # [W]


class Biaffine(nn.Module):
    """Scores every arc within each sentence.

    Args:
        input_size: The size of a word's state.
        hidden_size: The size of a word's vectors as a dependent and as a head.
        num_relations: The number of relation labels.
        num_tags: The number of part-of-speech tags.
        dropout: The dropout rate on those vectors.
    """

    def __init__(self, input_size: int, hidden_size: int, num_relations: int, num_tags: int, dropout: float) -> None:
        super().__init__()
        self.project = nn.Linear(input_size, 4 * hidden_size)  # As dependent and as head, for arcs and for relations.
        self.dropout = Dropout(dropout)
        self.arc = nn.Linear(hidden_size, hidden_size)
        self.distance = nn.Embedding(2 * MAX_DISTANCE + 1, 1)
        # A biaffine form with diagonal matrices: a full one for each relation would cost more than the encoder.
        self.relation = nn.Linear(3 * hidden_size, num_relations)
        self.tag = nn.Linear(input_size, num_tags)
        nn.init.zeros_(self.arc.weight)
        with torch.no_grad():
            self.distance.weight[:, 0] = -1.5 * torch.arange(-MAX_DISTANCE, MAX_DISTANCE + 1).abs().clamp(min=1).log()
            self.distance.weight[MAX_DISTANCE] = -2  # An arc from a word to itself makes it the root.

    def forward(self, states: Tensor, lengths: list[int]) -> TreeScores:
        layout = PackedLayout(lengths, states.device)
        mask = layout.padding.mask  # [N, L]
        vectors = self.dropout(leaky_relu(self.project(states), 0.1))
        arc_dependents, arc_heads, relation_dependents, relation_heads = vectors.chunk(4, dim=1)
        positions = torch.arange(mask.shape[1], device=states.device)
        distance_ids = (positions - positions[:, None]).clamp(-MAX_DISTANCE, MAX_DISTANCE) + MAX_DISTANCE
        arc_scores = (
            layout.pad_tokens(self.arc(arc_dependents)) @ layout.pad_tokens(arc_heads).mT
        ).float()  # [N, L, L]
        arc_scores = (arc_scores + self.distance(distance_ids).squeeze(2)).masked_fill(~mask[:, None], -torch.inf)
        arc_scores = arc_scores.flatten(0, 1).index_select(0, layout.padding.slot_indices)  # [W, L]
        return TreeScores(self, layout, arc_scores, self.tag(states).float(), relation_dependents, relation_heads)


class TreeScores(NamedTuple):
    """The output of `Biaffine`. Relations are scored on demand, for chosen arcs only."""

    scorer: Biaffine
    layout: PackedLayout
    arcs: Tensor  # [W, L]; a word's own column stands for ROOT
    tags: Tensor  # [W, tags]
    dependent_vectors: Tensor  # [W, hidden_size]
    head_vectors: Tensor  # [W, hidden_size]

    def get_head_columns(self, heads: Tensor) -> Tensor:
        """Convert 1-based heads [W] to columns of `arcs`."""
        return torch.where(heads > 0, heads - 1, self.layout.positions)

    def score_relations(self, heads: Tensor) -> Tensor:
        """Return the logits [W, relations] of the arcs to `heads`."""
        sentence_offsets = torch.arange(len(heads), device=heads.device) - self.layout.positions
        head_vectors = self.head_vectors.index_select(0, sentence_offsets + self.get_head_columns(heads))
        features = torch.cat([self.dependent_vectors, head_vectors, self.dependent_vectors * head_vectors], dim=1)
        return self.scorer.relation(features).float()

    def compute_loss(self, gold: TreeLabels) -> Tensor:
        """Return the cross-entropy of the arcs, relations and tags, summed over words."""
        gold_columns = torch.where(gold.heads == IGNORE_INDEX, IGNORE_INDEX, self.get_head_columns(gold.heads))
        logits = self.arcs, self.score_relations(gold.heads), self.tags
        labels = gold_columns, gold.relations, gold.tags
        losses = [
            cross_entropy(*arguments, ignore_index=IGNORE_INDEX, reduction="sum")
            for arguments in zip(logits, labels, strict=True)
        ]
        return torch.stack(losses).sum()

    def decode_trees(self) -> TreeLabels:
        """Return the highest-scoring tree of each sentence."""
        host_heads = decode_spanning_trees(self.arcs.detach().cpu().numpy(), self.layout.lengths)
        heads = torch.from_numpy(host_heads).to(self.arcs.device)
        relations = self.score_relations(heads)[:, 1:].argmax(1) + 1
        return TreeLabels(heads, relations * (heads > 0), self.tags.argmax(1))
