"""Parses questions in exam layout: a number, a stem and lettered options in running text."""

import re
from collections.abc import Iterable, Iterator
from itertools import takewhile
from string import ascii_lowercase, ascii_uppercase

from distsyn.data.io.records import Record

MAX_QUESTION_CHARS = 20_000
_QUESTION_NUMBER = re.compile(r"\s*\(?(\d{1,5})[.)\uff0e\u3001](?!\d) ?")
_OPTION_MARKER = re.compile(r"(?<!\S)(?:\(([A-Za-z])\)|([A-Z])[.)\uff0e\u3001]|([a-z])(?:\)|\.(?=\s)))")
_ANSWER_SUFFIX = re.compile(r"(?<!\S)(?:(?:correct )?answer|ans|key|答案)\s*[:\uff1a]\s*(.*)\s*\Z", re.I)
_TRAILING_NEWLINE = re.compile(r"\n\s*\Z")
# Text that is copied from a PDF has a space before a contraction's apostrophe.
_CONTRACTION_APOSTROPHE = re.compile(r"\s*\u2019(?=(?:[stdm]|ll|re|ve)\b)")


def split_inline_options(record: Record) -> Record:
    """Move the options, and any answer, from the record's `question` text to fields of their own."""
    text = _CONTRACTION_APOSTROPHE.sub("'", record.require_text("question"))
    default_fields = {}
    if number_match := _QUESTION_NUMBER.match(text):
        text = text[number_match.end() :]
    if answer_match := _ANSWER_SUFFIX.search(text):
        text = text[: answer_match.start()]
        default_fields["answer"] = answer_match[1]
    markers = _select_option_markers(record, text)
    option_ends = [*(marker.start() for marker in markers[1:]), len(text)]
    options = [" ".join(text[marker.end() : end].split()) for marker, end in zip(markers, option_ends, strict=True)]
    parsed_fields = {"question": _TRAILING_NEWLINE.sub("", text[: markers[0].start()]), "options": options}
    return Record(record.file, record.line_number, default_fields | record.fields | parsed_fields)


def _group_markers_by_letter(text: str) -> dict[str, list[re.Match[str]]]:
    markers_by_letter: dict[str, list[re.Match[str]]] = {}
    for marker in _OPTION_MARKER.finditer(text):
        markers_by_letter.setdefault(marker[1] or marker[2] or marker[3], []).append(marker)
    return markers_by_letter


def _select_option_markers(record: Record, text: str) -> list[re.Match[str]]:
    """Return the marker that starts each option, in alphabetical order."""
    markers_by_letter = _group_markers_by_letter(text)
    alphabet = ascii_uppercase if {"A", "B"} <= markers_by_letter.keys() else ascii_lowercase
    letters = list(takewhile(markers_by_letter.__contains__, alphabet))
    if len(letters) < 2:
        raise record.build_error(
            "a question needs two or more options: a list under 'options', a cell such as `in|on|at`, columns "
            "A, B, C and so on, or `A. in B. on` after the question."
        )
    markers: list[re.Match[str]] = []
    for letter in letters:
        previous_start = markers[-1].start() if markers else -1
        candidates = [marker for marker in markers_by_letter[letter] if marker.start() > previous_start]
        if len(candidates) > 1:  # As in "vitamin A." Only a marker at the start of a line is unambiguous.
            candidates = [marker for marker in candidates if _TRAILING_NEWLINE.search(text[: marker.start()])]
        if len(candidates) != 1:
            raise record.build_error(f"it is unclear where option {letter} starts. Put each option on its own line.")
        markers += candidates
    missing_letter = alphabet[len(letters) : len(letters) + 1]
    following_letter = alphabet[len(letters) + 1 : len(letters) + 2]
    if any(marker.start() > markers[0].start() for marker in markers_by_letter.get(following_letter, ())):
        raise record.build_error(
            f"there is an option {following_letter} but no option {missing_letter}. Letter them in order."
        )
    return markers


def read_exam_questions(file_name: str, lines: Iterable[str]) -> Iterator[Record]:
    """Yield the questions of a text file. Each starts with its number or after an empty line. Headings are skipped."""
    text = ""
    start_line_number = 0
    follows_empty_line = False
    for line_number, line in enumerate(lines, 1):
        if not line.strip():
            follows_empty_line = True
            continue
        has_options = bool({"B", "b"} & _group_markers_by_letter(text).keys())
        is_continuation = _OPTION_MARKER.match(line.lstrip()) or _ANSWER_SUFFIX.match(line.lstrip())
        is_numbered = _QUESTION_NUMBER.match(line)
        if has_options and not is_continuation and (follows_empty_line or is_numbered or _ANSWER_SUFFIX.search(text)):
            yield _build_question_record(file_name, start_line_number, text)
            text = ""
        elif is_numbered and not (has_options or _QUESTION_NUMBER.match(text)):
            text = ""  # It was a heading.
        if not text:
            start_line_number = line_number
        text += line
        follows_empty_line = False
        if len(text) > MAX_QUESTION_CHARS:
            raise _build_question_record(file_name, start_line_number, text).build_error(
                f"a question has over {MAX_QUESTION_CHARS:,} characters. Number each question, and letter its options."
            )
    if text:
        yield _build_question_record(file_name, start_line_number, text)


def _build_question_record(file_name: str, line_number: int, text: str) -> Record:
    fields = {"question": text}
    if number_match := _QUESTION_NUMBER.match(text):
        fields["id"] = number_match[1]
    return Record(file_name, line_number, fields)


def read_exam_answers(file_name: str, lines: Iterable[str]) -> Iterator[Record]:
    """Yield the entries of an answer key whose lines are such as "12. B". Other lines are skipped."""
    for line_number, line in enumerate(lines, 1):
        if number_match := _QUESTION_NUMBER.match(line):
            yield Record(file_name, line_number, {"id": number_match[1], "answer": line[number_match.end() :]})
