"""Rules for the sentence boundaries that typography implies: blank lines, list items, headings and final marks.

Treebanks record no line breaks, and a small one has few contexts for each mark. The rules apply to every language.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

# A line is short if it would fill less than this fraction of the longest line, with the next line's first word.
SHORT_LINE_FRACTION = 0.7
SHORT_LINE_BIAS = 6.0
FINAL_MARK_BIAS = 4.0

# Unlike a period, these have no other use: CJK, Indic, Arabic, Armenian, Ethiopic, Burmese and Khmer marks.
_FINAL_MARK = re.compile(
    r"[\u3002\uff61\uff01\uff1f\u0964\u0965\u06d4\u061f\u0589\u1362\u104b\u17d4]"
    r"(?=\s*[\w(\[\u201c\u2018\u3008\u300a\u300c\u300e\u3010\uff08])"  # A word, or an opening quote or bracket.
)
_LINE = re.compile(r"\S(?:[^\n\r\u2028\u2029]*\S)?")
_BLANK_LINE = re.compile(r"\n\s*\n|\r\s*\r|\u2029")
_LINE_BREAK = re.compile(r"[\n\r\u2028\u2029]")
_MARKER = re.compile(
    r"(?:(?P<bullet>[\u2022\u2023\u2043\u25a0-\u25ff\u2713\u2714\u27a2\u27a4\u30fb])\s*(?:\d{1,3}[.)]\s+)?"
    r"|(?P<heading>#{1,6})\s+"
    r"|(?P<dash>[-*+\u00b7\u2013\u2014])\s+"
    r"|(?P<number>\d{1,3}(?:\.\d{1,3})*(?:\.?\)|\.)|\d{1,2}(?:\.\d{1,2}){2,}|\(\d{1,3}\)|\[\d{1,3}\])\s+"
    r"|(?P<wide_number>\uff08?\d{1,3}[\u3001\uff09\uff0e](?!\d)|[\u2460-\u2473])\s*"
    r"|(?P<letter>\(?(?:[A-Za-z]|[ivx]{2,4}|[IVX]{2,4})[.)])\s+)(?=\S)"
)
_UNAMBIGUOUS_MARKERS = ("bullet", "heading")
_FIRST_LETTER_MARKER = re.compile(r"\(?[aAiI][.)]")
_COUNTER = re.compile(r"(\(?)([0-9]+|[a-z])(\.?\)|\.)")
_HORIZONTAL_RULE = re.compile(r"([-=_*~])\1{2,}")
_CONTINUATION_MARKS = ",;-(&/\u2014\uff0c\u3001\uff1b"


class BoundaryBias(NamedTuple):
    """A term to add to the sentence classifier's logit after each token that ends in (`start`, `end`]."""

    start: int
    end: int
    logit: float


def iter_layout_biases(paragraph: str) -> Iterator[BoundaryBias]:
    """Yield the biases of `paragraph`. An infinite one decides the boundary, and a later one replaces an earlier."""
    if not paragraph.isascii():
        yield from (BoundaryBias(*mark.span(), FINAL_MARK_BIAS) for mark in _FINAL_MARK.finditer(paragraph))
    if not _LINE_BREAK.search(paragraph):  # The frequent case.
        marker = _MARKER.match(paragraph, len(paragraph) - len(paragraph.lstrip()))
        while marker:
            yield BoundaryBias(*marker.span(), -math.inf)
            marker = _find_next_inline_marker(paragraph, marker)
            if marker:
                yield BoundaryBias(marker.start() - 2, marker.start(), math.inf)
        return
    lines = list(_LINE.finditer(paragraph))
    markers = _find_list_markers(paragraph, lines)
    yield from (BoundaryBias(*marker.span(), -math.inf) for marker in markers.values())
    short_length = SHORT_LINE_FRACTION * max(len(line[0]) for line in lines)
    for line, next_line in pairwise(lines):
        marker = markers.get(line.start())
        if (
            next_line.start() in markers
            or (marker and marker.lastgroup == "heading")
            or _HORIZONTAL_RULE.fullmatch(line[0])
            or _BLANK_LINE.search(paragraph, line.end(), next_line.start())
        ):
            yield BoundaryBias(line.end() - 1, line.end(), math.inf)
        elif _is_deliberate_break(line[0], next_line[0], short_length):
            yield BoundaryBias(line.end() - 1, line.end(), SHORT_LINE_BIAS)


def _find_next_inline_marker(line: str, marker: re.Match[str]) -> re.Match[str] | None:
    """Return the marker that continues a list within `line`, as "2." does after "1.", if its item is capitalized."""
    if marker["bullet"]:
        successor = marker["bullet"]
    elif counter := _COUNTER.fullmatch(marker[0].rstrip()):
        prefix, value, suffix = counter.groups()
        successor = f"{prefix}{int(value) + 1 if value.isdigit() else chr(ord(value) + 1)}{suffix} "
    else:
        return None
    index = line.find(f" {successor}", marker.end())
    next_marker = _MARKER.match(line, index + 1) if index >= 0 else None
    if not next_marker or marker["bullet"]:
        return next_marker
    previous_word = line[line.rfind(" ", 0, index) + 1 : index]  # Rules out references such as "Table 2."
    is_item = previous_word[:1].islower() and len(previous_word.rstrip(".")) > 2 and line[next_marker.end()].isupper()
    return next_marker if is_item else None


def _is_deliberate_break(line: str, next_line: str, short_length: float) -> bool:
    """Return whether `line` ends although wrapping did not require it, and `next_line` can start a sentence."""
    first_word = next_line.split(maxsplit=1)[0] if " " in next_line else next_line[0]
    is_short = len(line) + 1 + len(first_word) < short_length
    return is_short and line[-1] not in _CONTINUATION_MARKS and not first_word[0].islower()


def _find_list_markers(paragraph: str, lines: list[re.Match[str]]) -> dict[int, re.Match[str]]:
    """Return the markers of the list items among `lines`, by offset.

    Wrapped prose can also have a dash, a number or an initial at the start of a line. Such a marker counts only at the
    start of the paragraph, after a colon, or with another of its style.
    """
    markers = {}
    markers_by_style = defaultdict(list)
    follows_colon = True
    for line in lines:
        marker = _MARKER.match(paragraph, *line.span())
        if marker:
            markers_by_style[marker.lastgroup].append(marker)
            if follows_colon or marker.lastgroup in _UNAMBIGUOUS_MARKERS:
                markers[marker.start()] = marker
        follows_colon = line[0].endswith((":", "\uff1a"))
    for style, style_markers in markers_by_style.items():
        if len(style_markers) > 1 and (style != "letter" or _FIRST_LETTER_MARKER.match(style_markers[0][0])):
            markers |= {marker.start(): marker for marker in style_markers}
    return markers
