"""Counts and searches the dependency triples of a shard directory, with DuckDB.

DuckDB queries Arrow tables, not the files. The shard reader verifies page checksums, which DuckDB's does not, and
DuckDB then needs no access to the file system or the network. Values are bound as parameters, never formatted into SQL.
"""

import tempfile
import unicodedata
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from itertools import accumulate, groupby
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distsyn.config.base import suggest_choice
from distsyn.distributed.hardware import count_cores
from distsyn.errors import UserError
from distsyn.sentence import Sentence
from distsyn.storage.formats.shards import ShardDirectory, convert_to_sentences, read_table


class _TripleField(NamedTuple):
    column: str  # A list column of the shards.
    is_of_head: bool


FIELDS = {
    "dependent": _TripleField("words", is_of_head=False),
    "dependent_lemma": _TripleField("lemmas", is_of_head=False),
    "dependent_tag": _TripleField("upos", is_of_head=False),
    "relation": _TripleField("relations", is_of_head=False),
    "head": _TripleField("words", is_of_head=True),
    "head_lemma": _TripleField("lemmas", is_of_head=True),
    "head_tag": _TripleField("upos", is_of_head=True),
}
ROOT = "ROOT"  # Every head field of a root word, as in `Sentence.triples`.
_LABEL_COLUMNS = ("relations", "upos")
_FIELD_TYPE = pa.dictionary(pa.int32(), pa.string())


class TripleCounts(NamedTuple):
    """The result of `TripleQuery.count_groups`. The totals include the groups beyond its `limit`."""

    counts: dict[tuple[str, ...], int]  # By descending count, and then by key.
    group_count: int
    triple_count: int


class TripleMatch(NamedTuple):
    """One occurrence of a triple.

    Attributes:
        triple: The dependent, the relation and the head.
        sentence: The sentence that contains it.
        word_index: The dependent's index in `sentence.words`.
        sentence_number: The sentence's position in the shards, from 1, as `distsyn inspect --sentence` takes it.
    """

    triple: tuple[str, str, str]
    sentence: Sentence
    word_index: int
    sentence_number: int


class TripleQuery:
    """The triples of a shard directory that satisfy all of `conditions`.

    Args:
        directory: The output of a finished `distsyn parse`.
        conditions: For some keys of `FIELDS`, the required value, or several alternatives.
        ignore_case: Whether words and lemmas are converted to lower case before they are compared and grouped.
    """

    def __init__(
        self, directory: Path, conditions: Mapping[str, str | Iterable[str]], ignore_case: bool = False
    ) -> None:
        _validate_field_names(conditions)
        self.shards = ShardDirectory(directory)
        self.shard_paths = self.shards.list_shard_paths()
        self.ignore_case = ignore_case
        self.values_by_field = {name: _list_spellings(name, values, ignore_case) for name, values in conditions.items()}

    def count_groups(self, group_fields: Sequence[str], limit: int | None = None) -> TripleCounts:
        """Count the triples for each combination of values of `group_fields`, and return the `limit` most frequent."""
        _validate_field_names(group_fields)
        if not group_fields:
            raise UserError(f"Name at least one field to count by. Choose from: {', '.join(FIELDS)}.")
        if limit is not None and limit < 1:
            raise UserError(f"limit is {limit}, but it must be at least 1, or None for every group.")
        field_names = list(dict.fromkeys([*group_fields, *self.values_by_field]))
        read_errors: list[Exception] = []

        def iter_batches() -> Iterator[pa.RecordBatch]:
            try:
                yield from _map_in_threads(partial(self._read_triples, field_names), self.shard_paths)
            except Exception as error:  # DuckDB would replace it with an exception of its own.
                read_errors.append(error)

        keys = ", ".join(group_fields)
        statement = f"""
            WITH groups AS MATERIALIZED (
                SELECT {keys}, count(*) AS frequency FROM triples WHERE {self._build_predicate()} GROUP BY ALL
            )
            SELECT (SELECT count(*) FROM groups), (SELECT sum(frequency) FROM groups), frequency, {keys}
            FROM groups ORDER BY frequency DESC, {keys} LIMIT {"ALL" if limit is None else int(limit)}
        """
        schema = pa.schema(dict.fromkeys(field_names, _FIELD_TYPE))
        with _connect_database() as connection:
            connection.register("triples", pa.RecordBatchReader.from_batches(schema, iter_batches()))
            rows = connection.execute(statement, self._list_parameters()).fetchall()
        if read_errors:
            raise read_errors[0]
        group_count, triple_count = rows[0][:2] if rows else (0, 0)
        return TripleCounts({row[3:]: row[2] for row in rows}, group_count, triple_count)

    def iter_matches(self) -> Iterator[TripleMatch]:
        """Yield every occurrence in input order. Shards are read only as far as the iterator is consumed."""
        statement = f"SELECT word_offset FROM triples WHERE {self._build_predicate()} ORDER BY word_offset"
        sentence_counts = (shard_entry["sentences"] for shard_entry in self.shards.read_manifest()["shards"])
        first_sentence_numbers = accumulate(sentence_counts, initial=1)

        def find_word_offsets(path: Path) -> np.ndarray:
            triples = self._read_triples(list(self.values_by_field) or ["relation"], path)
            with connection.cursor() as cursor:
                cursor.register("triples", triples.append_column("word_offset", pa.arange(0, len(triples))))
                return cursor.execute(statement, self._list_parameters()).fetchnumpy()["word_offset"]

        with (
            _connect_database() as connection,
            closing(_map_in_threads(find_word_offsets, self.shard_paths)) as results,
        ):
            for path, word_offsets in zip(self.shard_paths, results, strict=True):
                yield from _load_matches(path, word_offsets, next(first_sentence_numbers))

    def _build_predicate(self) -> str:
        predicates = [f"{name} IN ({', '.join('?' * len(values))})" for name, values in self.values_by_field.items()]
        return " AND ".join(predicates) or "true"

    def _list_parameters(self) -> list[str]:
        return [value for values in self.values_by_field.values() for value in values]

    def _read_triples(self, field_names: Sequence[str], path: Path) -> pa.RecordBatch:
        """Return a row for each word of one shard. The strings stay dictionary-encoded, which halves the time."""
        table = read_table(path, sorted({"heads", *(FIELDS[name].column for name in field_names)}), as_dictionary=True)
        heads = table["heads"].combine_chunks()
        head_ids = heads.flatten().to_numpy()  # [words]; counted from 1 in each sentence
        sentence_offsets = heads.offsets.to_numpy()  # [sentences + 1]
        head_offsets = np.repeat(sentence_offsets[:-1], np.diff(sentence_offsets)) + head_ids - 1  # [words]
        arrays = {}
        for name in field_names:
            column, is_of_head = FIELDS[name]
            values = table[column].combine_chunks().flatten()
            if len(values) != len(head_ids):
                raise _build_missing_values_error(path, column)
            dictionary = values.dictionary
            indices = values.indices.to_numpy()
            if self.ignore_case and column not in _LABEL_COLUMNS:
                dictionary = pc.utf8_lower(dictionary)
            if is_of_head:
                indices = np.where(head_ids > 0, indices.take(head_offsets), len(dictionary))
                dictionary = pa.concat_arrays([dictionary, pa.array([ROOT])])
            arrays[name] = pa.DictionaryArray.from_arrays(indices, dictionary, safe=False)
        return pa.record_batch(arrays)


def _validate_field_names(names: Iterable[str]) -> None:
    for name in names:
        if name not in FIELDS:
            raise UserError(f"A triple has no field {name!r}. {suggest_choice(name, list(FIELDS))}")


def _list_spellings(field_name: str, values: str | Iterable[str], ignore_case: bool) -> list[str]:
    """Return `values` in both Unicode normalization forms, or for a relation or a tag, in both cases."""
    alternatives = list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    if not alternatives or not all(isinstance(value, str) and value for value in alternatives):
        raise UserError(f"The condition on {field_name} is {values!r}. It must be one or more non-empty strings.")
    if FIELDS[field_name].column in _LABEL_COLUMNS:
        spellings = [spelling for value in alternatives for spelling in (value.lower(), value.upper())]
    else:
        spellings = [unicodedata.normalize(form, value) for value in alternatives for form in ("NFC", "NFD")]
    if ignore_case:
        spellings += pc.utf8_lower(pa.array(spellings)).to_pylist()
    return sorted({*alternatives, *spellings})


@contextmanager
def _connect_database() -> Generator[duckdb.DuckDBPyConnection]:
    """Open an in-memory database that loads no extension, and whose only files are spilled to a temporary directory."""
    with tempfile.TemporaryDirectory(prefix="distsyn-duckdb-") as spill_directory:
        config: dict[str, str | bool | int | float | list[str]] = {
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "temp_directory": spill_directory,
            "threads": count_cores(),
        }
        with duckdb.connect(config=config) as connection:
            connection.execute("SET enable_external_access = false")
            yield connection


def _map_in_threads[Result](function: Callable[[Path], Result], paths: Sequence[Path]) -> Generator[Result]:
    """Yield the results in order, with at most two for each core in memory."""
    thread_count = count_cores()
    with ThreadPoolExecutor(thread_count) as executor:
        for start in range(0, len(paths), 2 * thread_count):
            yield from executor.map(function, paths[start : start + 2 * thread_count])


def _build_missing_values_error(path: Path, column: str) -> UserError:
    message = f"{path} has sentences without {column}, because its parser does not predict them."
    if column == "lemmas":
        message += " Use the fields dependent and head instead, or parse with parser.kind=stanza."
    return UserError(message)


def _load_matches(path: Path, word_offsets: np.ndarray, first_sentence_number: int) -> Iterator[TripleMatch]:
    """Yield a match for each of `word_offsets`, which index the concatenated words of the shard `path`."""
    if not len(word_offsets):
        return
    table = read_table(path)
    sentence_offsets = table["heads"].combine_chunks().offsets.to_numpy()
    row_indices = sentence_offsets.searchsorted(word_offsets, "right") - 1
    word_indices = word_offsets - sentence_offsets[row_indices]
    for row_index, positions in groupby(zip(row_indices.tolist(), word_indices.tolist(), strict=True), itemgetter(0)):
        (sentence,) = convert_to_sentences(table.slice(row_index, 1))
        triples = list(sentence.triples())
        for _, word_index in positions:
            yield TripleMatch(triples[word_index], sentence, word_index, first_sentence_number + row_index)
