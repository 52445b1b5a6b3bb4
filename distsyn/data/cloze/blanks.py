"""Finds a question's blanks, and splits each option into one filler per blank."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from distsyn.data.io.records import Record
from distsyn.sentence import Passage

UNKNOWN_WORD = "[?]"  # Stands for another question's blank, in a question that was extracted from a passage.
BLANK = re.compile(
    r"[_\uff3f]+\s?\(?\d{1,3}\)?\s?[_\uff3f]+"  # With the question's number inside.
    r"|(?:\(\d{1,3}\)\s*)?[_\uff3f]{2,}|(?<!\w)[_\uff3f](?!\w)"  # An underscore in an identifier is not a blank.
    r"|[\[<{(](?i:blank|mask|gap)[\]>})]"
)
# These are also ordinary punctuation, so each is tried only if `BLANK` and the earlier ones have no match.
_FALLBACK_BLANKS = (
    re.compile(r"[(\uff08\[{]\s*[)\uff09\]}]|-{4,}"),
    re.compile(r"\.{4,}|\u2026{2,}"),
    re.compile(r"\.{3}|\u2026"),
)
_SPACE_RUN = re.compile(r"\s*[ \xa0\u3000]{3}\s*")
_SPACE_BEFORE_DIALOGUE_TURN = re.compile(r"(?<=[.?!\uff1f\uff01])\s+(?=[-\u2013\u2014]|$)")
_FILLER_SEPARATORS = ("[;\uff1b]", r"\.{3,}|\u2026+", "[,\uff0c]", "/")  # In order of preference.
_EMPTY_FILLER = re.compile(r"不填|\((?:no word|no article|none|nothing)\)|[\u2205\u00d8]", re.I)
_DASH_FILLER = re.compile(r"[/\\\u00d7]|[-\u2013\u2014]+")  # Empty, unless the question is about punctuation.


class QuestionTemplate(NamedTuple):
    """A question that is split at its blanks."""

    segments: list[str]  # The text around the blanks.
    option_fillers: list[list[str]]  # For each option, one filler per blank.


def split_question(record: Record, question: str, options: Sequence[str]) -> QuestionTemplate:
    """Split `question` at its blanks and `options` into fillers. Errors cite `record`."""
    segments = _split_at_blanks(question)
    blank_count = len(segments) - 1
    if blank_count == 0:
        raise record.build_error("the question has no blank. Write each blank as underscores: ___")
    option_fillers = _split_options(record, options, blank_count)
    for blank_index in range(blank_count):
        has_word_filler = any(re.search(r"\w", fillers[blank_index]) for fillers in option_fillers)
        for fillers in option_fillers:
            filler = fillers[blank_index]
            if _EMPTY_FILLER.fullmatch(filler) or (has_word_filler and _DASH_FILLER.fullmatch(filler)):
                fillers[blank_index] = ""
    segments = [re.sub(r"\s+", " ", segment) for segment in segments]
    if not "".join(segments).strip() and not all(map(any, option_fillers)):
        raise record.build_error("with its empty option the question is empty. Add text around the blank.")
    return QuestionTemplate(segments, option_fillers)


def _split_at_blanks(question: str) -> list[str]:
    for pattern in (BLANK, *_FALLBACK_BLANKS):
        segments = pattern.split(question)
        if len(segments) > 1:
            return segments
    return BLANK.split(_SPACE_RUN.sub(" ___", _SPACE_BEFORE_DIALOGUE_TURN.sub(" ", question)))


def _split_options(record: Record, options: Sequence[str], blank_count: int) -> list[list[str]]:
    if blank_count == 1:
        if all(re.search(r"\S\s*[;\uff1b]\s*\S", option) for option in options):
            raise record.build_error("every option has several parts, but there is one blank. Write each blank as ___")
        return [[" ".join(option.split())] for option in options]
    for separator in _FILLER_SEPARATORS:
        option_fillers = [[" ".join(filler.split()) for filler in re.split(separator, option)] for option in options]
        if all(len(fillers) == blank_count for fillers in option_fillers):
            return option_fillers
    invalid_option = next(option for option in options if len(re.split(_FILLER_SEPARATORS[0], option)) != blank_count)
    raise record.build_error(
        f"the question has {blank_count} blanks, so {invalid_option!r} needs as many parts, separated by ';'. "
        "If it has fewer, write each blank as underscores: ___"
    )


def fill_blanks(segments: Sequence[str], fillers: Sequence[str]) -> Passage:
    """Join `segments` with `fillers` between them, and mark the fillers' spans."""
    text = segments[0].lstrip()
    spans = []
    for filler, next_segment in zip(fillers, segments[1:], strict=True):
        if text[-1:].isalnum():  # A blank that has no space around it is still a separate word.
            text += " "
        spans.append((len(text), len(text) + len(filler)))
        text += filler
        if not text[-1:].strip():
            text += next_segment.lstrip()
        elif next_segment[:1].isalnum():
            text += " " + next_segment
        else:
            text += next_segment
    return Passage(text.rstrip(), (tuple(spans),))
