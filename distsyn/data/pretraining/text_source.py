"""A pretraining corpus, raw text or parsed shards, and the chunks of it that can be tokenized independently."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from distsyn.data.corpus.counts import get_position
from distsyn.data.corpus.documents import TextConfig
from distsyn.data.corpus.reader import MAX_REJECTED, Corpus
from distsyn.data.corpus.units import Unit, UnitContent
from distsyn.data.normalization import normalize_sentence, normalize_text
from distsyn.errors import UserError
from distsyn.sentence import Document, Sentence
from distsyn.storage.fingerprints import (
    INPUT_BLOCK_BYTES,
    BlockHasher,
    compute_checksums,
    compute_fingerprint,
    hash_blocks,
)
from distsyn.storage.formats.shards import ShardDirectory, convert_to_sentences, read_table

type Texts = Sequence[Document | Sentence]


def get_normalized_text(text: Document | Sentence) -> str:
    """Return the text as it was written, with each run of whitespace as one space."""
    return text.reconstruct_text()[0] if isinstance(text, Sentence) else " ".join(text.text.split())


def split_into_sentences(
    texts: Texts, split_documents: Callable[[list[Document]], list[list[Sentence]]]
) -> list[list[Sentence]]:
    """Return each text's sentences. `split_documents` is called once, with the texts that are not yet sentences."""
    sentence_lists = iter(split_documents([text for text in texts if isinstance(text, Document)]))
    return [next(sentence_lists) if isinstance(text, Document) else [text] for text in texts]


class ShardSummary(NamedTuple):
    sentence_count: int
    selected_count: int
    last_doc_id: str | None  # Of the selected sentences.


class ShardUnit(NamedTuple):
    """The sentences of one shard whose parse confidence is at least `min_confidence`, or all if that is None."""

    path: Path
    min_confidence: float | None = None

    def read_content(self) -> UnitContent:
        return UnitContent(list(convert_to_sentences(self._select_rows(read_table(self.path)))))

    def summarize_rows(self) -> ShardSummary:
        table = read_table(self.path, ["doc_id", "confidence"])
        doc_ids = self._select_rows(table)["doc_id"]
        return ShardSummary(len(table), len(doc_ids), doc_ids[-1].as_py() if len(doc_ids) else None)

    def _select_rows(self, table: pa.Table) -> pa.Table:
        if self.min_confidence is None:
            return table
        if table["confidence"].null_count:
            raise UserError(
                f"data.min_confidence is set, but {self.path} has sentences without a parse confidence: release 0.1.0 "
                "wrote it, or its parser gives none. Parse the text again, or unset data.min_confidence."
            )
        return table.filter(pc.greater_equal(table["confidence"], pa.scalar(self.min_confidence, pa.float32())))


class LoadedChunk(NamedTuple):
    texts: Texts  # In NFC.
    previous_doc_id: str | None  # The document of the text that precedes them.


class TextChunk(NamedTuple):
    """Consecutive paragraphs or sentences of a corpus. It holds no text, so that a worker and not the driver reads it.

    Attributes:
        units: Consecutive units of the corpus.
        text_range: The chunk's part of their concatenated texts.
        character_count: The chunk's size. For a shard, its size in bytes approximates this.
        previous_doc_id: The document of the text that precedes `units`. It is used if `text_range` starts at 0.
    """

    units: Sequence[Unit | ShardUnit]
    text_range: slice
    character_count: int
    previous_doc_id: str | None

    def load_texts(self) -> LoadedChunk:
        unit_texts = [text for unit in self.units for text in unit.read_content().texts]
        texts = [
            normalize_sentence(text) if isinstance(text, Sentence) else text._replace(text=normalize_text(text.text))
            for text in unit_texts[self.text_range]
        ]
        start_index = self.text_range.start
        return LoadedChunk(texts, get_position(unit_texts[start_index - 1])[0] if start_index else self.previous_doc_id)


class TextSource:
    """One value of `data.train` or `data.dev`.

    Args:
        path: A shard directory, or any file, directory or glob that `Corpus` reads.
        config: How raw text is read.
        max_rejected: The largest fraction of raw text that may be unreadable.
        exclude: Paths whose files are not part of a raw corpus.
        min_confidence: The lowest parse confidence of a sentence of shards. It does not apply to raw text.
        legacy_paragraphs: Whether raw text is split into paragraphs as in release 0.1.0.
    """

    def __init__(
        self,
        path: Path,
        config: TextConfig,
        max_rejected: float = MAX_REJECTED,
        exclude: Sequence[Path] = (),
        min_confidence: float | None = None,
        legacy_paragraphs: bool = False,
    ) -> None:
        self.path = path
        self.config = config
        shards = ShardDirectory(path)
        if shards.has_manifest():
            self.corpus = None
            self.files = shards.list_shard_paths()
            self.min_confidence = min_confidence
            if min_confidence is not None and self.files:
                ShardUnit(self.files[0], min_confidence).summarize_rows()  # Fails early if it has no confidences.
        else:
            self.corpus = Corpus([path], config, max_rejected=max_rejected, exclude=exclude)
            self.corpus.options = self.corpus.options._replace(is_segmented=not legacy_paragraphs)
            self.files = self.corpus.files
            self.min_confidence = None
        self.total_bytes = sum(file.stat().st_size for file in self.files)

    def get_selection_key(self) -> list[float]:
        """Return the part of a cache key that `min_confidence` adds. Without a filter, keys are unchanged."""
        return [] if self.min_confidence is None else [self.min_confidence]

    def fingerprint_content(self, cache_directory: Path, block_hasher: BlockHasher = hash_blocks) -> str:
        """Fingerprint the files' content and relative names, and the settings. Unchanged files are not read again."""
        root = os.path.commonpath([file.parent for file in self.files] or [self.path])
        relative_names = [os.path.relpath(file, root) for file in self.files]  # A suffix selects the file's format.
        checksums = compute_checksums(self.files, cache_directory, INPUT_BLOCK_BYTES, block_hasher)
        is_segmented = self.corpus and self.corpus.options.is_segmented
        settings = [self.config.get_identity(), is_segmented, *self.get_selection_key()]
        return compute_fingerprint([relative_names, checksums, *settings])
