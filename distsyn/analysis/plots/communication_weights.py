"""Word and edge weights at each step of communication (the communication paper's Figure 8)."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.patches import Arc

from distsyn.analysis.plots.style import COLORS, create_figure
from distsyn.models.encoders.neighbours import LEFT, NEXT, PARENT, PREVIOUS, RIGHT
from distsyn.sentence import Sentence

type WeightByEdge = dict[tuple[int, int], float]


class EdgeWeights(NamedTuple):
    """Each sums to 1."""

    tree: WeightByEdge
    sequence: WeightByEdge


def compute_edge_weights(heads: Sequence[int], attention: np.ndarray) -> EdgeWeights:
    """Give each edge the attention that its two words pay to each other.

    Args:
        heads: The 1-based head of each word.
        attention: [W, 7]; the sum of both encoders' attention. Dependents on one side split their slot equally.
    """
    head_slots = {index: (head - 1, LEFT if index < head - 1 else RIGHT) for index, head in enumerate(heads) if head}
    slot_sizes = Counter(head_slots.values())
    tree_weights = {
        (index, slot[0]): attention[index, PARENT] + attention[slot] / slot_sizes[slot]
        for index, slot in head_slots.items()
    }
    sequence_weights = {
        (index, index + 1): attention[index, NEXT] + attention[index + 1, PREVIOUS] for index in range(len(heads) - 1)
    }
    return EdgeWeights(_normalize_weights(tree_weights), _normalize_weights(sequence_weights))


def _normalize_weights(weights: WeightByEdge) -> WeightByEdge:
    total = sum(weights.values())
    return {edge: weight / total for edge, weight in weights.items()}


def plot_communication_weights(sentence: Sentence, attention_by_step: Sequence[np.ndarray], output_path: Path) -> None:
    """Plot one row for each step, from its attention [W, 7] on `sentence`."""
    word_widths = np.array([len(word) + 2.5 for word in sentence.words])
    weights_by_step = [compute_edge_weights(sentence.heads, attention) for attention in attention_by_step]
    all_weights = [weight for step in weights_by_step for weights in step for weight in weights.values()]
    figure_width = max(5, 0.8 + 0.085 * word_widths.sum())
    with create_figure(output_path, figure_width, 0.4 + 0.95 * len(weights_by_step)) as figure:
        panels = figure.subplots(len(weights_by_step), squeeze=False)[:, 0]
        for step, (axes, edge_weights) in enumerate(zip(panels, weights_by_step, strict=True), 1):
            _draw_step(axes, sentence.words, word_widths, edge_weights, max(all_weights, default=1))
            axes.text(-1, 0, f"t = {step}", ha="right", va="center", color="grey")
        figure.supxlabel("Tree edges above, sequence edges below. Width and shade show weight.", fontsize=8)


def _draw_step(
    axes: Axes, words: Sequence[str], word_widths: np.ndarray, edge_weights: EdgeWeights, max_weight: float
) -> None:
    word_centers = word_widths.cumsum() - word_widths / 2
    word_weights = np.zeros(len(words))
    for weights, color, direction in zip(edge_weights, COLORS, (1, -1), strict=False):
        for edge, weight in weights.items():
            word_weights[list(edge)] += weight
            endpoints = word_centers[list(edge)]
            arc_width = np.ptp(endpoints)
            arc_height = 2.6 * (arc_width / word_widths.sum()) ** 0.5 if direction > 0 else 0.55
            arc = Arc(
                (endpoints.mean(), 0.26 * direction),
                arc_width,
                arc_height,
                theta1=90 - 90 * direction,
                theta2=270 - 90 * direction,
                color=color,
                linewidth=0.2 + 3 * weight / max_weight,
            )
            axes.add_patch(arc)
    for word, center, weight in zip(words, word_centers, word_weights / (word_weights.max() or 1), strict=True):
        box_style = {"facecolor": colormaps["Greens"](0.55 * weight), "linewidth": 0, "boxstyle": "round,pad=0.2"}
        axes.text(center, 0, word, ha="center", va="center", bbox=box_style)
    axes.set(xlim=(-8, word_widths.sum()), ylim=(-0.65, 1.6))
    axes.set_axis_off()
