"""The maximum spanning tree with a single root, crossing arcs allowed (Chu, Liu and Edmonds).

Row i of a sentence's scores holds word i's score for each head. The diagonal is its score for being the root.
"""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from distsyn.data.batch import compute_offsets, compute_positions, upload_array


class _Contraction(NamedTuple):
    """What is needed to expand a cycle that was contracted into one node."""

    heads: np.ndarray  # The greedy heads before the contraction.
    outside_nodes: np.ndarray
    cycle_nodes: np.ndarray
    best_dependents: np.ndarray  # For each head of the contracted node, the cycle member that takes that arc.
    best_heads: np.ndarray  # For each outside node, its best head in the cycle.


def decode_spanning_trees(scores: np.ndarray, lengths: list[int]) -> np.ndarray:
    """Return each word's 1-based head within its sentence, or 0 for the root.

    All sentences are first decoded greedily at once. Only those that then have a cycle run the full algorithm.

    Args:
        scores: [W, longest sentence], with -inf beyond each sentence's end.
        lengths: The word count of each sentence.
    """
    offsets = compute_offsets(lengths)
    positions = compute_positions(lengths)
    sentence_indices = np.repeat(np.arange(len(lengths)), lengths)
    heads = _select_greedy_heads(scores, positions, sentence_indices, offsets)
    ancestors = heads + offsets[sentence_indices]
    for _ in range(max(lengths).bit_length()):
        ancestors = ancestors[ancestors]
    misses_root = heads[ancestors] != positions[ancestors]
    for sentence_index in np.unique(sentence_indices[misses_root]).tolist():
        rows = slice(offsets[sentence_index], offsets[sentence_index] + lengths[sentence_index])
        heads[rows] = _run_chu_liu_edmonds(scores[rows, : lengths[sentence_index]].astype(np.float64))
    return np.where(heads == positions, 0, heads + 1)


def compute_confidences(scores: Tensor, heads: np.ndarray, lengths: list[int]) -> list[float]:
    """Return each sentence's mean probability of the chosen heads, as a value that float32 stores exactly.

    Args:
        scores: [W, longest sentence], with -inf beyond each sentence's end.
        heads: [W] each word's 1-based head within its sentence, or 0 for the root.
        lengths: The word count of each sentence.
    """
    head_columns = upload_array(np.where(heads > 0, heads - 1, compute_positions(lengths)), scores.device)
    probabilities = scores.softmax(1).gather(1, head_columns[:, None]).flatten().numpy(force=True)
    sums = np.add.reduceat(probabilities, compute_offsets(lengths), dtype=np.float64)
    return (sums / lengths).astype(np.float32).tolist()


def _select_greedy_heads(
    scores: np.ndarray, positions: np.ndarray, sentence_indices: np.ndarray, offsets: np.ndarray
) -> np.ndarray:
    """Give each word its best head, except the word in each sentence that gains most from being the root.

    Every single-rooted tree pays any penalty on roots once, and under some penalty each of these choices is its
    word's best. So if they form a tree, it is the optimal one.
    """
    word_indices = np.arange(len(positions))
    arc_scores = scores.copy()
    arc_scores[word_indices, positions] = -np.inf
    heads = arc_scores.argmax(1)
    root_costs = arc_scores[word_indices, heads] - scores[word_indices, positions]
    root_indices = np.lexsort((root_costs, sentence_indices))[offsets]
    heads[root_indices] = positions[root_indices]
    return heads


def _run_chu_liu_edmonds(scores: np.ndarray) -> np.ndarray:
    """Return one sentence's 0-based heads, with the root as its own head."""
    contractions = []
    while True:
        nodes = np.arange(len(scores))
        heads = _select_greedy_heads(scores, nodes, np.zeros_like(nodes), nodes[:1])
        cycle = _find_cycle(heads.tolist())
        if not cycle:
            break
        outside_nodes = np.delete(nodes, cycle)
        # A member that takes a head outside the cycle, or becomes the root, gives up its arc inside the cycle.
        gains = scores[cycle] - scores[cycle, heads[cycle]][:, None]
        scores_as_dependent = np.column_stack([gains[:, outside_nodes], gains[range(len(cycle)), cycle]])
        scores_as_head = scores[outside_nodes][:, cycle]
        contractions.append(
            _Contraction(heads, outside_nodes, np.array(cycle), scores_as_dependent.argmax(0), scores_as_head.argmax(1))
        )
        outside_scores = np.column_stack([scores[outside_nodes][:, outside_nodes], scores_as_head.max(1)])
        scores = np.vstack([outside_scores, scores_as_dependent.max(0)])
    for expanded_heads, outside_nodes, cycle_nodes, best_dependents, best_heads in reversed(contractions):
        dependent = cycle_nodes[best_dependents[heads[-1]]]
        original_nodes = np.append(outside_nodes, dependent)
        has_head_in_cycle = heads[:-1] == len(outside_nodes)
        expanded_heads[outside_nodes] = np.where(has_head_in_cycle, cycle_nodes[best_heads], original_nodes[heads[:-1]])
        expanded_heads[dependent] = original_nodes[heads[-1]]
        heads = expanded_heads
    return heads


def _find_cycle(heads: list[int]) -> list[int]:
    """Return the nodes of a cycle, or an empty list if there is none."""
    visited_from = [-1] * len(heads)
    for start_node in range(len(heads)):
        node = start_node
        path = []
        while visited_from[node] < 0:
            visited_from[node] = start_node
            path.append(node)
            node = heads[node]
        if visited_from[node] == start_node and heads[node] != node:
            return path[path.index(node) :]
    return []
