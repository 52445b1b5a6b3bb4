"""Resolves a question's answer, written as an option's text, letter or position, to that option."""

import re
from collections.abc import Iterator, Sequence
from string import ascii_lowercase

from distsyn.data.io.records import Record, format_value
from distsyn.data.normalization import fold_text

ANSWER_FIELDS = ("answer", "correct_answer", "correct", "key", "label")
# Groups: the option's letter, and the option's text if it follows.
_LETTER_ANSWER = re.compile(r"[(\[]?([A-Za-z])(?:[.)\]]?|[.)\]:]\s*(\S.*))")
_POSITION_ANSWER = re.compile(r"([0-9]{1,4})(?:\.0)?")


def get_raw_answer(record: Record) -> str | None:
    """Return the answer as it is written in `record`, with whitespace collapsed, or None if there is none."""
    value = next((record.get_value(name) for name in ANSWER_FIELDS if record.has_field(name)), None)
    if isinstance(value, list):
        if len(value) > 1:
            raise record.build_error(f"the question has {len(value)} answers. Give one.")
        value = value[0] if value else None
    if value is None:
        return None
    return " ".join(format_value(value).split()) or None


def resolve_answers(records: Sequence[Record], option_lists: Sequence[Sequence[str]]) -> Iterator[str | None]:
    """Yield each question's correct option, or None if it has no answer.

    An ambiguous answer such as "a" or "1" is read in the notation of the file's unambiguous answers.

    Args:
        records: All questions of one file.
        option_lists: The options of each record.
    """
    interpretations = [_interpret_answer(*question) for question in zip(records, option_lists, strict=True)]
    file_notations = {notation for candidates in interpretations if len(candidates) == 1 for notation in candidates}
    for record, candidates in zip(records, interpretations, strict=True):
        notations = sorted(file_notations & candidates.keys() or candidates)
        if len({candidates[notation] for notation in notations}) > 1:
            raise record.build_error(
                f"the answer {get_raw_answer(record)!r} is both {' and '.join(notations)}. "
                "Write every answer in the file as a letter in brackets, such as (A)."
            )
        yield candidates[notations[0]] if notations else None


def _interpret_answer(record: Record, options: Sequence[str]) -> dict[str, str]:
    """Map each notation in which the record's answer is valid to the option that it then selects."""
    answer = get_raw_answer(record)
    if answer is None:
        return {}
    candidates = {}
    matching_options = [option for option in options if _is_same_text(option, answer)]
    if matching_options:
        candidates["an option's text"] = answer if answer in matching_options else matching_options[0]
    if letter_match := _LETTER_ANSWER.fullmatch(answer):
        letter, option_text = letter_match.groups()
        index = ascii_lowercase.index(letter.lower())
        if index < len(options) and (not option_text or _is_same_text(options[index], option_text)):
            candidates["an option's letter"] = options[index]
        elif index < len(options) and not matching_options:
            raise record.build_error(
                f"the answer is {answer!r}, but option {letter} is {options[index]!r}. Correct one of them."
            )
    if position_match := _POSITION_ANSWER.fullmatch(answer):
        for base in (0, 1):
            index = int(position_match[1]) - base
            if 0 <= index < len(options):
                candidates[f"a position counted from {base}"] = options[index]
    if not candidates:
        raise record.build_error(
            f"the answer {answer!r} is not among {list(options)}. Give the option's letter or its text."
        )
    return candidates


def _is_same_text(option: str, answer: str) -> bool:
    return fold_text(option) == fold_text(answer)
