"""Finds the documents of a corpus that repeat an earlier one, in three steps that workers run.

1. `write_signatures` computes a signature for each document of a unit.
2. `merge_boundary_signatures` completes the signatures of documents that may span units.
3. `write_duplicates` compares the documents that agree in one band of their signatures.

No step's result depends on the order in which its calls run, or on where the units end.
"""

import json
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import regex
import xxhash
from rensa import RMinHash

from distsyn.data.corpus.counts import get_position
from distsyn.data.corpus.units import Unit
from distsyn.data.normalization import normalize_text
from distsyn.sentence import Document, Sentence
from distsyn.storage.atomic import write_atomically
from distsyn.storage.temporaries import delete_temporary

DuplicateKind = Literal["exact", "near"]

SHINGLE_TOKENS = 5
MIN_SIMILARITY = 0.8
# Two documents with a Jaccard similarity of 0.85 agree in some band with a probability of 99.4%.
BAND_COUNTS = {"exact": 1, "near": 16}
MINHASH_COUNT = 128
PARTITION_DOCUMENTS = 1_000_000  # Bounds the memory of `write_duplicates`.

_UNSPACED_SCRIPTS = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_TOKEN = regex.compile(rf"[\w--[{_UNSPACED_SCRIPTS}]]+|\S", regex.V1)
_ROW_BITS = 32  # A document's rank is its unit's index, shifted by this, plus its position in the unit.
_DUPLICATE_ROW_GROUP_ROWS = 10_000


class _SignedDocument(NamedTuple):
    doc_id: str
    rank: int  # Increases in input order.
    last_unit_index: int
    signature: list[int]  # 32-bit values.


def _compute_signature(texts: Sequence[Document | Sentence], kind: DuplicateKind) -> list[int]:
    """Return the signature of consecutive texts of one document. `_merge_signatures` joins those of its parts."""
    strings = [text.text if isinstance(text, Document) else text.reconstruct_text().text for text in texts]
    if kind == "exact":
        digests = [
            xxhash.xxh3_128_digest(string.encode(), get_position(text)[1])
            for text, string in zip(texts, strings, strict=True)
        ]
        return _merge_signatures(np.frombuffer(b"".join(digests), "<u4").reshape(len(texts), -1), kind)
    minhash = RMinHash(num_perm=MINHASH_COUNT, seed=0)
    for string in strings:
        tokens = _TOKEN.findall(normalize_text(string).casefold())
        shingle_count = max(len(tokens) - SHINGLE_TOKENS + 1, 1)
        minhash.update([" ".join(tokens[index : index + SHINGLE_TOKENS]) for index in range(shingle_count)])
    return minhash.digest()


def _merge_signatures(signatures: Any, kind: DuplicateKind) -> list[int]:
    array = np.asarray(signatures, np.uint32)
    return (array.sum(0, np.uint32) if kind == "exact" else array.min(0)).tolist()


def _write_table(path: Path, table: pa.Table, **options: Any) -> None:
    with write_atomically(path) as temporary_path:
        pq.write_table(table, temporary_path, **options)


class DuplicateIndex(NamedTuple):
    """The signatures and the duplicates of one corpus.

    Attributes:
        path: A directory that all workers see. Its Parquet files have no suffix, so that no glob of shards finds them.
        kind: `exact` compares the text of the paragraphs and their offsets. `near` compares the sets of
            `SHINGLE_TOKENS`-grams, ignoring case, by MinHash.
    """

    path: Path
    kind: DuplicateKind

    def get_signature_path(self, unit_index: int | None) -> Path:
        """Return the signature file of a unit or, for None, of the documents at unit boundaries."""
        return self.path / "signatures" / ("boundaries" if unit_index is None else str(unit_index))

    def delete_signatures(self) -> None:
        delete_temporary(self.path / "signatures")

    def get_duplicates_path(self, band_index: int, partition_index: int) -> Path:
        return self.path / "duplicates" / f"{band_index}-{partition_index}"

    def write_signatures(self, unit: Unit) -> None:
        groups = groupby(unit.read_content().texts, key=lambda text: get_position(text)[0])
        documents = [
            _SignedDocument(doc_id, rank, unit.unit_index, _compute_signature(list(texts), self.kind))
            for rank, (doc_id, texts) in enumerate(groups, unit.unit_index << _ROW_BITS)
        ]
        metadata = {"boundaries": json.dumps(documents[:1] + documents[1:][-1:])}
        table = self._build_signature_table(documents[1:-1]).replace_schema_metadata(metadata)
        _write_table(self.get_signature_path(unit.unit_index), table)

    def merge_boundary_signatures(self, unit_count: int) -> int:
        """Write the signatures of each unit's first and last document, and return the corpus's number of documents."""
        parts: list[_SignedDocument] = []
        inner_count = 0
        for unit_index in range(unit_count):
            metadata = pq.read_metadata(self.get_signature_path(unit_index))
            inner_count += metadata.num_rows
            for fields in json.loads(metadata.metadata[b"boundaries"]):
                part = _SignedDocument(*fields)
                if parts and parts[-1].doc_id == part.doc_id:
                    signature = _merge_signatures([parts[-1].signature, part.signature], self.kind)
                    parts[-1] = parts[-1]._replace(last_unit_index=unit_index, signature=signature)
                else:
                    parts.append(part)
        _write_table(self.get_signature_path(None), self._build_signature_table(parts))
        return inner_count + len(parts)

    def _build_signature_table(self, documents: Sequence[_SignedDocument]) -> pa.Table:
        signatures = [np.array(document.signature, "<u4") for document in documents]
        # One byte of each MinHash value is enough to estimate the similarity.
        checks = [
            (signature if self.kind == "exact" else signature.astype(np.uint8)).tobytes() for signature in signatures
        ]
        columns = {
            "doc_id": pa.array([document.doc_id for document in documents], pa.large_string()),
            "rank": pa.array([document.rank for document in documents], pa.int64()),
            "last_unit_index": pa.array([document.last_unit_index for document in documents], pa.int64()),
            "check": pa.array(checks, pa.large_binary()),
        }
        band_count = BAND_COUNTS[self.kind]
        for band_index in range(band_count):
            bands = (signature.reshape(band_count, -1)[band_index].tobytes() for signature in signatures)
            columns[f"key{band_index}"] = pa.array(map(xxhash.xxh3_64_intdigest, bands), pa.uint64())
        return pa.table(columns)

    def write_duplicates(self, unit_count: int, band_index: int, partition_index: int, partition_count: int) -> None:
        """Compare each document with the first that has the same key in a band, for one partition of the keys."""
        key_name = f"key{band_index}"
        tables = []
        for unit_index in [*range(unit_count), None]:
            with pq.ParquetFile(self.get_signature_path(unit_index)) as file:
                table = file.read(["doc_id", "rank", "last_unit_index", "check", key_name], use_threads=False)
            tables.append(table.filter(table[key_name].to_numpy() % partition_count == partition_index))
        table = pa.concat_tables(tables).sort_by("rank")
        _, first_rows, key_indices = np.unique(table[key_name].to_numpy(), return_index=True, return_inverse=True)
        original_rows = first_rows[key_indices]
        candidate_rows = np.flatnonzero(original_rows != np.arange(len(table)))
        candidates = table.take(candidate_rows)
        originals = table.take(original_rows[candidate_rows])
        min_agreement = 1 if self.kind == "exact" else MIN_SIMILARITY
        is_duplicate = [agreement >= min_agreement for agreement in _iter_agreements(candidates, originals)]
        duplicates = candidates.select(["doc_id", "rank", "last_unit_index"])
        duplicates = duplicates.append_column("original_id", originals["doc_id"])
        duplicates = duplicates.append_column("original_rank", originals["rank"])
        path = self.get_duplicates_path(band_index, partition_index)
        _write_table(
            path, duplicates.filter(pa.array(is_duplicate, pa.bool_())), row_group_size=_DUPLICATE_ROW_GROUP_ROWS
        )

    def read_duplicates(self, unit_index: int) -> dict[str, str | None]:
        """Return the duplicates that have text in a unit, with the earliest document that each one repeats.

        The value is None for a duplicate that starts in an earlier unit, so that each is reported once.
        """
        filters = [("rank", "<", (unit_index + 1) << _ROW_BITS), ("last_unit_index", ">=", unit_index)]
        table = pq.read_table(self.path / "duplicates", filters=filters, use_threads=False)
        rows = table.sort_by([("original_rank", "descending")]).to_pylist()
        return {row["doc_id"]: row["original_id"] if row["rank"] >> _ROW_BITS == unit_index else None for row in rows}


def _iter_agreements(first: pa.Table, second: pa.Table) -> Iterator[float]:
    """Yield the fraction of equal bytes in each row's `check`."""
    for first_check, second_check in zip(first["check"], second["check"], strict=True):
        yield np.mean(np.frombuffer(first_check.as_py(), np.uint8) == np.frombuffer(second_check.as_py(), np.uint8))
