"""Cloze passages in CLOTH's format: an `article`, and `options` and `answers` for each of its blanks."""

import re
from bisect import bisect_right
from collections.abc import Iterator
from pathlib import PurePath

from distsyn.data.cloze.blanks import UNKNOWN_WORD
from distsyn.data.io.records import Record

_BLANK = re.compile("_+")
_SENTENCE_END = re.compile(
    r"(?<!\bM[rs])(?<!\bMrs)(?<!\b[DJS][rt])(?<!\b[A-Za-z])"  # Not a title or an initial.
    r"""[.!?]+(?:["']+(?=\s))?(?=\s*["']?\s*[A-Z_])"""
)


def split_passage(record: Record, context_sentences: int) -> Iterator[Record]:
    """Yield one question record per blank. The other blanks in its text become `UNKNOWN_WORD`.

    Args:
        record: A passage.
        context_sentences: How many sentences to include on each side of the blank's sentence.
    """
    text = record.require_text("article")
    blanks = list(_BLANK.finditer(text))
    option_lists = record.get_value("options")
    answers = record.get_value("answers") or [None] * len(blanks)
    if not all(isinstance(values, list) and len(values) == len(blanks) for values in (option_lists, answers)):
        raise record.build_error(
            f"the article has {len(blanks)} blanks, so it needs as many `options` lists and `answers`."
        )
    doc_id = record.get_text("source") or f"{PurePath(record.file).stem}:{record.line_number}"
    boundaries = [0, *(match.end() for match in _SENTENCE_END.finditer(text)), len(text)]
    for blank_number, (blank, options, answer) in enumerate(zip(blanks, option_lists, answers, strict=True), 1):
        end_boundary_index = bisect_right(boundaries, blank.start())
        start = boundaries[max(end_boundary_index - 1 - context_sentences, 0)]
        end = boundaries[min(end_boundary_index + context_sentences, len(boundaries) - 1)]
        left_context = _BLANK.sub(UNKNOWN_WORD, text[start : blank.start()])
        right_context = _BLANK.sub(UNKNOWN_WORD, text[blank.end() : end])
        is_letter = isinstance(answer, str) and re.fullmatch("[A-Z]", answer)
        fields = {
            "id": f"{doc_id}-{blank_number}",
            "doc_id": doc_id,
            "question": f"{left_context} ___ {right_context}",
            "options": options,
            "answer": f"({answer})" if is_letter else answer,  # Brackets tell option A from the word "A".
        }
        yield Record(record.file, record.line_number, fields)
