"""Computes the coordinates of a dependency tree's arc diagram, in pixels. Words sit on y = 0; y grows downward."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

WORD_CHARACTER_PIXELS = 8
RELATION_CHARACTER_PIXELS = 6
WORD_PADDING_PIXELS = 14
LEVEL_PIXELS = 16
HEAD_OFFSET_PIXELS = 4  # Separates the arcs that leave a word from the one that enters it.


class WordLabel(NamedTuple):
    text: str
    x: float
    is_marked: bool


class Arc(NamedTuple):
    relation: str
    head_x: float
    dependent_x: float
    top_y: int


class TreeLayout(NamedTuple):
    words: list[WordLabel]
    arcs: list[Arc]
    width: int
    height: int


def compute_tree_layout(
    words: Sequence[str], heads: Sequence[int], relations: Sequence[str], marked: Sequence[bool]
) -> TreeLayout:
    """Route each arc from its head to its dependent, above all the shorter arcs that it spans.

    Args:
        words: The sentence.
        heads: Each word's head, counted from 1; 0 is ROOT.
        relations: Each word's relation to its head.
        marked: Whether each word is highlighted.
    """
    word_widths = [
        max(WORD_CHARACTER_PIXELS * len(word), RELATION_CHARACTER_PIXELS * len(relation)) + WORD_PADDING_PIXELS
        for word, relation in zip(words, relations, strict=True)
    ]
    centers = [end - word_width / 2 for end, word_width in zip(accumulate(word_widths), word_widths, strict=True)]
    head_indices = {index: head - 1 for index, head in enumerate(heads) if head}

    gap_levels = [0] * len(words)  # The highest arc over the gap after each word.
    arcs = []
    for index in sorted(head_indices, key=lambda index: abs(head_indices[index] - index)):
        head_index = head_indices[index]
        start, stop = sorted((index, head_index))
        level = max(gap_levels[start:stop], default=0) + 1
        gap_levels[start:stop] = [level] * (stop - start)
        head_x = centers[head_index] + (HEAD_OFFSET_PIXELS if index > head_index else -HEAD_OFFSET_PIXELS)
        arcs.append(Arc(relations[index], head_x, centers[index], -LEVEL_PIXELS * (level + 1)))

    labels = [WordLabel(*fields) for fields in zip(words, centers, marked, strict=True)]
    return TreeLayout(labels, arcs, sum(word_widths), LEVEL_PIXELS * (max(gap_levels, default=0) + 2))
