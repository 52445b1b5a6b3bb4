"""Triple shards: Parquet files with one row per parsed sentence, and the manifest that lists them."""

import json
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import batched
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from distsyn.errors import UserError
from distsyn.sentence import Multiword, Rejection, Sentence
from distsyn.storage.atomic import write_atomically
from distsyn.storage.formats.base import DirectoryFormat, validate_fields
from distsyn.storage.temporaries import delete_temporary

SCHEMA = pa.schema(
    {
        "doc_id": pa.string(),
        "words": pa.list_(pa.string()),
        "heads": pa.list_(pa.int32()),
        "relations": pa.list_(pa.string()),
        "upos": pa.list_(pa.string()),
        "lemmas": pa.list_(pa.string()),
        "starts": pa.list_(pa.int64()),
        "ends": pa.list_(pa.int64()),
        "multiwords": pa.list_(pa.struct({"start": pa.int64(), "end": pa.int64(), "text": pa.string()})),
        "confidence": pa.float32(),
    }
)
REQUIRED_COLUMNS = SCHEMA.names[:-1]  # Release 0.1.0 wrote no others.
# Character offsets increase in small steps, so delta encoding needs a few bits per value.
_DELTA_ENCODED_COLUMNS = [
    "starts.list.element",
    "ends.list.element",
    "multiwords.list.element.start",
    "multiwords.list.element.end",
]
_DICTIONARY_ENCODED_COLUMNS = [
    "doc_id",
    *(f"{name}.list.element" for name in ("words", "heads", "relations", "upos", "lemmas")),
]
_SHARD_NAME_PATTERN = "[0-9]" * 6 + ".parquet"
_WORK_DIRECTORY_NAME = ".distsyn-work"
_FOOTER_READER_THREADS = 8  # Hide the latency of a network file system.
_SIZE_SCHEMA = {"sentences": int, "words": int, "bytes": int}


class ShardDiagnostics(NamedTuple):
    """The text of a shard that the parser rejected, and the sentences that it split for exceeding `max_words`."""

    rejected: list[Rejection]
    split: list[Rejection]


class ShardFooter(NamedTuple):
    """A shard's counts, and the `diagnostics` and `input_report` that were passed to `write_shard`."""

    byte_count: int
    sentence_count: int
    word_count: int
    document_count: int
    first_document_id: str | None
    last_document_id: str | None
    diagnostics: ShardDiagnostics
    input_report: Any


class ShardDirectory(DirectoryFormat):
    """The output of `distsyn parse`. The manifest has `complete: false` until every shard is written."""

    format_name = "shards"
    format_version = 2
    manifest_name = "manifest.json"
    manifest_schema: ClassVar[Mapping[str, type]] = {"complete": bool}
    reserved_names = ("config.yaml", "rejected.jsonl", "split.jsonl", _WORK_DIRECTORY_NAME, _SHARD_NAME_PATTERN)
    linkable_names = (_SHARD_NAME_PATTERN,)

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.config_path = path / "config.yaml"
        self.rejected_path = path / "rejected.jsonl"
        self.split_path = path / "split.jsonl"
        self.work_path = path / _WORK_DIRECTORY_NAME  # Which part of the input each shard comes from.

    def read_manifest(self) -> dict[str, Any]:
        manifest = super().read_manifest()
        if manifest["complete"]:
            validate_fields(self.manifest_path, manifest, {"shards": list, **_SIZE_SCHEMA})
            for shard_entry in manifest["shards"]:
                validate_fields(self.manifest_path, shard_entry, {"file": str, **_SIZE_SCHEMA})
        return manifest

    def get_shard_path(self, index: int) -> Path:
        """Return the path of shard `index`, which need not exist."""
        return self.path / f"{index:06d}.parquet"

    def list_written_shards(self) -> list[Path]:
        """Return the shards that exist so far, in order."""
        return sorted(self.path.glob(_SHARD_NAME_PATTERN))

    def has_shards(self) -> bool:
        """Return whether any shard has been written."""
        return any(self.path.glob(_SHARD_NAME_PATTERN))

    def is_complete(self) -> bool:
        """Return whether parsing has finished and every shard in the manifest exists."""
        if not self.has_manifest() or not self.read_manifest()["complete"]:
            return False
        return all(path.exists() for path in self.list_shard_paths())

    def list_shard_paths(self) -> list[Path]:
        """Return the shards in the manifest. Raises UserError if parsing has not finished."""
        manifest = self.read_manifest()
        if not manifest["complete"]:
            raise UserError(f"{self.path} is only partly parsed. Run the same `distsyn parse` command to finish it.")
        return [self.path / shard_entry["file"] for shard_entry in manifest["shards"]]

    def iter_sentences(self) -> Iterator[Sentence]:
        """Yield every sentence, in input order."""
        for path in self.list_shard_paths():
            yield from read_shard(path)

    def iter_footers(self, shard_count: int) -> Iterator[ShardFooter]:
        """Yield the footers of the first `shard_count` shards, in order."""
        with ThreadPoolExecutor(_FOOTER_READER_THREADS) as executor:
            paths = map(self.get_shard_path, range(shard_count))
            for batch in batched(paths, 8 * _FOOTER_READER_THREADS):  # noqa: B911 (Python 3.12 has no `strict`)
                yield from executor.map(read_footer, batch)

    def delete_work_directory(self) -> None:
        delete_temporary(self.work_path)

    def write_final_manifest(
        self,
        shard_count: int,
        fields: Mapping[str, Any],
        document_count: int = 0,
        footers: Iterable[ShardFooter] | None = None,
    ) -> dict[str, Any]:
        """Write and return the manifest that marks the directory as complete.

        Args:
            shard_count: The number of shards, all of which exist.
            fields: Further manifest fields.
            document_count: The number of documents that were read. The default is the number that were parsed.
            footers: The result of `iter_footers`, if the caller has it.
        """
        shard_entries: list[dict[str, Any]] = []
        parsed_count = 0
        previous_document_id = None
        for index, footer in enumerate(footers or self.iter_footers(shard_count)):
            sizes = {"sentences": footer.sentence_count, "words": footer.word_count, "bytes": footer.byte_count}
            shard_entries.append({"file": self.get_shard_path(index).name, **sizes})
            if footer.document_count:
                continues_document = footer.first_document_id == previous_document_id
                parsed_count += footer.document_count - int(continues_document)
                previous_document_id = footer.last_document_id
        document_count = document_count or parsed_count
        manifest = {
            "complete": True,
            **fields,
            "documents": document_count,
            "parsed_documents": parsed_count,
            "rejected_documents": document_count - parsed_count,
            **{name: sum(shard_entry[name] for shard_entry in shard_entries) for name in _SIZE_SCHEMA},
            "shards": shard_entries,
        }
        self.write_manifest(manifest)
        return manifest


def write_shard(
    path: Path,
    sentences: Sequence[Sentence],
    diagnostics: ShardDiagnostics | None = None,
    input_report: Any = None,
    optional_columns: Mapping[str, pa.Array] | None = None,
) -> None:
    """Write `sentences` to one Parquet file atomically.

    Args:
        path: The shard.
        sentences: Its rows.
        diagnostics: Stored in the footer.
        input_report: A JSON value to store in the footer, about the input that the sentences came from.
        optional_columns: The columns after `REQUIRED_COLUMNS`. By default, only `confidence`.
    """
    columns = {name: build_column(sentences, name) for name in REQUIRED_COLUMNS}
    if optional_columns is None:
        optional_columns = {"confidence": build_column(sentences, "confidence")}
    table = pa.table({**columns, **optional_columns})
    document_ids = list(dict.fromkeys(sentence.doc_id for sentence in sentences))
    metadata = {
        "words": sum(map(len, sentences)),
        "documents": [len(document_ids), document_ids[:1], document_ids[-1:]],
        "notes": diagnostics or ShardDiagnostics([], []),
        "input": input_report,
    }
    with write_atomically(path) as temporary_path:
        pq.write_table(
            table.replace_schema_metadata({name: json.dumps(value) for name, value in metadata.items()}),
            temporary_path,
            compression="zstd",
            compression_level=9,
            use_dictionary=_DICTIONARY_ENCODED_COLUMNS,
            column_encoding=dict.fromkeys(_DELTA_ENCODED_COLUMNS, "DELTA_BINARY_PACKED"),
            write_page_checksum=True,
        )


def build_column(sentences: Sequence[Sentence], name: str) -> pa.Array:
    """Return the column `name` of `SCHEMA`."""
    return pa.array([getattr(sentence, name) for sentence in sentences], SCHEMA.field(name).type)


def read_diagnostics(path: Path) -> ShardDiagnostics:
    """Return the diagnostics that were passed to `write_shard`."""
    return read_footer(path).diagnostics


def read_table(path: Path, columns: list[str] | None = None, as_dictionary: bool = False) -> pa.Table:
    """Read one shard, verifying page checksums.

    Args:
        path: The shard.
        columns: By default, those of `SCHEMA`. `confidence` is null if the shard has no such column.
        as_dictionary: Whether strings stay dictionary-encoded.
    """
    names = SCHEMA.names if columns is None else columns
    dictionary_columns = _DICTIONARY_ENCODED_COLUMNS if as_dictionary else None
    with _translate_shard_errors(path):
        parquet_file = pq.ParquetFile(path, page_checksum_verification=True, read_dictionary=dictionary_columns)
        if parquet_file.schema_arrow.names[: len(REQUIRED_COLUMNS)] != REQUIRED_COLUMNS:
            raise ValueError("its columns are not those of a shard")
        table = parquet_file.read(names)  # It ignores a missing column.
        if "confidence" in names and "confidence" not in table.column_names:
            confidence = pa.nulls(parquet_file.metadata.num_rows, pa.float32())
            return pa.table({name: confidence if name == "confidence" else table[name] for name in names})
        return table


def read_shard(path: Path) -> list[Sentence]:
    """Read the sentences of one shard."""
    return convert_to_sentences(read_table(path))


def read_shards(directory: Path) -> Iterator[Sentence]:
    """Yield the sentences of a complete shard directory, in input order."""
    return ShardDirectory(directory).iter_sentences()


def convert_to_sentences(table: pa.Table) -> list[Sentence]:
    """Convert rows that have every column of `SCHEMA`."""
    rows = table.select(SCHEMA.names).to_pylist()
    return [Sentence(**row | {"multiwords": [Multiword(**token) for token in row["multiwords"]]}) for row in rows]


@contextmanager
def _translate_shard_errors(path: Path) -> Generator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, KeyError, ValueError) as error:
        raise UserError(f"Cannot read {path}: {error}. Delete it, and rerun the command that wrote it.") from None


def read_footer(path: Path) -> ShardFooter:
    with _translate_shard_errors(path):
        file_metadata = pq.read_metadata(path)
        metadata = file_metadata.metadata or {}
        document_count, first_ids, last_ids = json.loads(metadata[b"documents"])
        rejected, split = json.loads(metadata[b"notes"])
        return ShardFooter(
            byte_count=path.stat().st_size,
            sentence_count=file_metadata.num_rows,
            word_count=json.loads(metadata[b"words"]),
            document_count=document_count,
            first_document_id=next(iter(first_ids), None),
            last_document_id=next(iter(last_ids), None),
            diagnostics=ShardDiagnostics([Rejection(*row) for row in rejected], [Rejection(*row) for row in split]),
            input_report=json.loads(metadata.get(b"input", "null")),
        )
