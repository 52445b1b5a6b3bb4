"""Reads and writes predicates and semantic roles in CoNLL-2008, CoNLL-2009 and Universal Propositions."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from distsyn.data.datasets.conllu import Block, build_sentence, read_blocks, split_cells, validate_block_length
from distsyn.data.io.sources import Source
from distsyn.errors import UserError
from distsyn.sentence import Sentence

NO_ROLE = "_"

_FORMAT_NAMES = "CoNLL-2008, CoNLL-2009 or Universal Propositions"
_MIN_COLUMN_COUNT = 10


class Frame(NamedTuple):
    """One predicate of a sentence. `roles` has one role per word, or is empty if the file has no role columns."""

    location: str
    sentence: Sentence
    predicate_index: int
    roles: tuple[str, ...]


class _ColumnLayout(NamedTuple):
    """A format's column indices. One column of roles per predicate follows `sense`."""

    word: int
    head: int
    relation: int
    predicate_flag: int
    sense: int


_UNIVERSAL_PROPOSITIONS = _ColumnLayout(word=1, head=6, relation=7, predicate_flag=10, sense=10)
_CONLL_2008 = _ColumnLayout(word=5, head=8, relation=9, predicate_flag=10, sense=10)
_CONLL_2009 = _ColumnLayout(word=1, head=8, relation=10, predicate_flag=12, sense=13)


class _SentenceTable(NamedTuple):
    rows: dict[int, list[str]]  # The cells of each word, by line number.
    layout: _ColumnLayout
    predicate_indices: list[int]

    def get_column(self, column_index: int) -> list[str]:
        return [cells[column_index] for cells in self.rows.values()]


def read_frames(source: Source) -> Iterator[Frame]:
    """Yield one frame per predicate. The format is detected from each sentence's columns."""
    for block in read_blocks(source, _FORMAT_NAMES):
        table = _parse_table(source.name, block)
        if not table.predicate_indices:
            continue
        layout = table.layout
        first_role_column = layout.sense + 1
        has_roles = max(map(len, table.rows.values())) > first_role_column
        if has_roles:
            _validate_role_columns(source.name, table)
        line_numbers = list(table.rows)
        sentence = build_sentence(
            f"{source.name}:{line_numbers[0]}",
            table.get_column(layout.word),
            table.get_column(layout.head),
            table.get_column(layout.relation),
        )
        for role_column, predicate_index in enumerate(table.predicate_indices, first_role_column):
            roles = tuple(role or NO_ROLE for role in table.get_column(role_column)) if has_roles else ()
            yield Frame(f"{source.name}:{line_numbers[predicate_index]}", sentence, predicate_index, roles)


def write_roles(source: Source, roles: Iterator[Sequence[str]]) -> Iterator[str]:
    """Yield the lines of `source`, with each predicate's role column replaced by the next item of `roles`."""
    for block in read_blocks(source, _FORMAT_NAMES):
        table = _parse_table(source.name, block)
        role_columns = [next(roles) for _ in table.predicate_indices]
        roles_by_word = zip(*role_columns, strict=True)
        for line_number, line in block:
            if role_columns and line_number in table.rows:
                leading_cells = table.rows[line_number][: table.layout.sense + 1]
                line = "\t".join([*leading_cells, *next(roles_by_word)])
            yield line + "\n"
        yield "\n"


def _parse_table(file: str, block: Block) -> _SentenceTable:
    validate_block_length(file, block)
    rows: dict[int, list[str]] = {}
    for line_number, line in block:
        cells = split_cells(line)
        if cells[0].isdecimal():
            expected_id = len(rows) + 1
            if cells[0] != str(expected_id) or len(cells) < _MIN_COLUMN_COUNT:
                raise UserError(
                    f"{file}:{line_number}: expected word {expected_id} in {_FORMAT_NAMES}, with tabs between its "
                    "columns and a blank line after each sentence."
                )
            rows[line_number] = cells
        elif not re.fullmatch(r"#.*|\d+[-.]\d+", cells[0]):  # A comment, a multiword token or an empty node.
            raise UserError(
                f"{file}:{line_number}: expected a word's number followed by a tab, or # before a comment, "
                f"in {_FORMAT_NAMES}."
            )

    layout = _detect_layout(list(rows.values()))
    predicate_indices = []
    for word_index, cells in enumerate(rows.values()):
        cells += [NO_ROLE] * (layout.sense + 1 - len(cells))
        # CoNLL-2009's test files flag a predicate but omit its sense.
        if {cells[layout.predicate_flag], cells[layout.sense]} - {NO_ROLE, ""}:
            predicate_indices.append(word_index)
    return _SentenceTable(rows, layout, predicate_indices)


def _detect_layout(rows: list[list[str]]) -> _ColumnLayout:
    """Identify the format by which columns contain head indices."""

    def matches_column(column_index: int, pattern: str) -> bool:
        return all(re.fullmatch(pattern, cells[column_index]) for cells in rows)

    if matches_column(_UNIVERSAL_PROPOSITIONS.head, r"\d+") and not matches_column(_CONLL_2008.head, r"\d+"):
        return _UNIVERSAL_PROPOSITIONS
    # CoNLL-2009 has the predicted head where CoNLL-2008 has the relation.
    return _CONLL_2009 if matches_column(_CONLL_2008.relation, r"\d+|_") else _CONLL_2008


def _validate_role_columns(file: str, table: _SentenceTable) -> None:
    predicate_count = len(table.predicate_indices)
    for line_number, cells in table.rows.items():
        role_count = len(cells) - (table.layout.sense + 1)
        if role_count != predicate_count:
            raise UserError(
                f"{file}:{line_number}: {predicate_count} predicates need as many role columns, "
                f"but the row has {role_count}. Write {NO_ROLE} where a word has no role."
            )
