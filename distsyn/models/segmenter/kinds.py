"""Script-independent classes of segments, and the attributes that describe a segment's paragraph by them.

Stored models depend on every value here.
"""

from enum import IntEnum

import numpy as np
import regex

from distsyn.models.segmenter.table import SegmentTable


class Kind(IntEnum):
    PADDING = 0
    ABBREVIATION = 1
    LOWERCASE = 2
    UPPERCASE = 3
    CAPITALIZED = 4
    HIRAGANA = 5
    KATAKANA = 6
    CASELESS = 7
    NUMBER = 8
    ELLIPSIS = 9
    PERIOD = 10
    TERMINATOR = 11  # Any other mark that ends a sentence.
    OPENING_BRACKET = 12
    CLOSING_BRACKET = 13
    OPENING_QUOTE = 14
    CLOSING_QUOTE = 15
    NEUTRAL_QUOTE = 16
    COLON = 17
    COMMA = 18
    DASH = 19
    SYMBOL = 20


# The first alternative that matches gives the kind.
_KIND_PATTERN = regex.compile(
    r"(?P<PADDING>$)|(?P<ABBREVIATION>[\p{L}\d].*\.$)|(?P<LOWERCASE>\p{Ll})|(?P<UPPERCASE>\p{Lu}\P{Ll}+$)"
    r"|(?P<CAPITALIZED>[\p{Lu}\p{Lt}])|(?P<HIRAGANA>\p{Hiragana})|(?P<KATAKANA>[\p{Katakana}\u30fc])"
    r"|(?P<CASELESS>\p{L})|(?P<NUMBER>\p{N})|(?P<ELLIPSIS>(?:\.\.|\u2026)[.\u2026]*$)|(?P<PERIOD>\.$)"
    r"|(?P<TERMINATOR>\p{Sentence_Terminal}+$)|(?P<OPENING_QUOTE>[\p{Pi}\u201e\u201a\u300c\u300e\u00bf\u00a1]|``)"
    r"|(?P<CLOSING_QUOTE>[\p{Pf}\u300d\u300f])|(?P<OPENING_BRACKET>\p{Ps})|(?P<CLOSING_BRACKET>\p{Pe})"
    r"|(?P<NEUTRAL_QUOTE>[\"']+$)|(?P<COLON>[:\uff1a]$)|(?P<COMMA>\p{Terminal_Punctuation}$)|(?P<DASH>\p{Pd})"
    r"|(?P<SYMBOL>)"
)
_SENTENCE_DELIMITERS = (Kind.PADDING, Kind.PERIOD, Kind.TERMINATOR, Kind.ELLIPSIS)
_BRACKETS = (Kind.PADDING, Kind.OPENING_BRACKET, Kind.CLOSING_BRACKET)
_DISTANCE_BINS = (2, 3, 4, 5, 7, 10, 15, 25, 40)


def classify_word(word: str) -> Kind:
    return Kind[_KIND_PATTERN.match(word).lastgroup]


def _find_kinds(kinds: np.ndarray, selected_kinds: tuple[Kind, ...]) -> np.ndarray:
    """Return the indices at which `kinds` has one of `selected_kinds`."""
    is_selected = np.zeros(len(Kind), bool)
    is_selected[list(selected_kinds)] = True
    return np.flatnonzero(is_selected[kinds])


def compute_kind_pairs(segments: SegmentTable) -> np.ndarray:
    """Return, for each boundary, a number below `len(Kind) ** 2` for the kinds on its two sides."""
    kinds = segments.get_padded_attribute("c")
    return (kinds[:-1] * len(Kind) + kinds[1:])[segments.padded_indices]


def include_closing_marks(tokens: SegmentTable, ends_sentence: np.ndarray) -> np.ndarray:
    """Move each sentence end in the mask `ends_sentence` past the closing quotes and brackets that adjoin it.

    A sentence does not end before an adjoining comma. A small treebank has too few examples to teach either rule.
    """
    next_kinds = tokens.get_padded_attribute("c")[tokens.padded_indices + 1]
    is_closed = tokens.adjoins_next & ((next_kinds == Kind.CLOSING_QUOTE) | (next_kinds == Kind.CLOSING_BRACKET))
    allowed_indices = np.flatnonzero(~is_closed)
    result = np.zeros_like(ends_sentence)
    result[allowed_indices[allowed_indices.searchsorted(np.flatnonzero(ends_sentence))]] = True
    return result & ~(tokens.adjoins_next & (next_kinds == Kind.COMMA))


def detect_brackets(segments: SegmentTable, indices: np.ndarray) -> np.ndarray:
    """Return whether the boundary after each padded index is between an opening and a closing bracket."""
    kinds = segments.get_padded_attribute("c")
    bracket_indices = _find_kinds(kinds, _BRACKETS)
    bracket_kinds = kinds[bracket_indices]
    ranks = np.searchsorted(bracket_indices, indices, "right")
    return (bracket_kinds[ranks - 1] == Kind.OPENING_BRACKET) & (bracket_kinds[ranks] == Kind.CLOSING_BRACKET)


def describe_left_span(segments: SegmentTable, indices: np.ndarray) -> np.ndarray:
    """Encode the span from the previous sentence delimiter: its length, and whether it starts the paragraph."""
    kinds = segments.get_padded_attribute("c")
    delimiter_indices = _find_kinds(kinds, _SENTENCE_DELIMITERS)
    previous_indices = delimiter_indices[np.searchsorted(delimiter_indices, indices) - 1]
    return 2 * np.digitize(indices - previous_indices, _DISTANCE_BINS) + (kinds[previous_indices] == Kind.PADDING)


def describe_right_span(segments: SegmentTable, indices: np.ndarray) -> np.ndarray:
    """Encode the span to the next sentence delimiter: its length, and whether the paragraph ends without one."""
    kinds = segments.get_padded_attribute("c")
    delimiter_indices = _find_kinds(kinds, _SENTENCE_DELIMITERS)
    next_indices = delimiter_indices[np.searchsorted(delimiter_indices, indices, "right")]
    return 2 * np.digitize(next_indices - indices, _DISTANCE_BINS) + (kinds[next_indices] == Kind.PADDING)


def describe_capitalization(segments: SegmentTable, indices: np.ndarray) -> np.ndarray:
    """Encode which of the two nearest probable sentence starts on each side are lowercase.

    A lowercase word after a period starts a sentence only if the writer does not capitalize the others.
    """
    kinds = segments.get_padded_attribute("c")
    start_indices = _find_kinds(kinds[:-1], _SENTENCE_DELIMITERS) + 1
    start_kinds = kinds[start_indices]
    is_lowercase = start_kinds == Kind.LOWERCASE
    is_padding = start_kinds == Kind.PADDING
    left_ranks = np.searchsorted(start_indices, indices, "right") - 1
    right_ranks = np.searchsorted(start_indices, indices + 1, "right")
    codes = np.zeros(len(indices), np.int64)
    for ranks in (left_ranks - 1, left_ranks, right_ranks):
        codes = 3 * codes + is_lowercase[ranks] + 2 * is_padding[ranks]
    return codes
