"""Streams the paragraphs of many files in a fixed order, and accounts for every document that is rejected."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated

from pydantic import Field

from distsyn.config.base import OPERATIONAL
from distsyn.data.corpus.counts import ReadCounts
from distsyn.data.corpus.documents import TextConfig
from distsyn.data.corpus.file_reader import FileReader, ReadOptions
from distsyn.data.io.listing import list_files
from distsyn.errors import UserError
from distsyn.sentence import Document, Rejection, Sentence

MAX_REJECTED = 0.05
MaxRejected = Annotated[
    float,
    OPERATIONAL,
    Field(
        default=MAX_REJECTED,
        ge=0,
        le=1,
        description="Maximum fraction of the corpus that may be rejected: of its records and paragraphs, or of its "
        "bytes for unreadable files.",
    ),
]


class Corpus:
    """An iterable of paragraphs and treebank sentences. `counts` describes the latest iteration.

    Iterating reads it in this process. `distributed.workers.units` reads it on workers.

    Args:
        paths: Files, directories, archives or globs.
        config: How to decode and split the files.
        sample_fraction: Read only this fraction of the text, as a deterministic random sample.
        max_rejected: The fraction of rejected input that `validate_rejection_rate` allows.
        exclude: Files, directories or globs to leave out.

    Attributes:
        files: The files on disk, each once.
        root: Their common directory. Document ids are relative to it.
        total_bytes: Their size on disk.
        bytes_read: How many of `total_bytes` have been consumed.
        counts: The documents and rejections so far.
        options: What a worker needs to read any part of the corpus.
        on_rejected: Called with each rejection, including empty documents.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        config: TextConfig,
        sample_fraction: float = 1,
        max_rejected: float = MAX_REJECTED,
        exclude: Sequence[Path] = (),
    ) -> None:
        self.config = config
        self.max_rejected = max_rejected
        self.exclude = exclude
        self.files = list_files(*paths, exclude=exclude)
        if not self.files:
            raise UserError(
                f"{', '.join(map(str, paths))} contains no files besides those of {', '.join(map(str, exclude))}. "
                "Use separate files for training and validation."
            )
        self.root = os.path.commonpath([file.parent for file in self.files])
        self.options = ReadOptions(config, self.root, sample_fraction)
        self.file_sizes = [file.stat().st_size for file in self.files]
        self.total_bytes = sum(self.file_sizes)
        self.on_rejected: Callable[[Rejection], object] = lambda rejection: None
        self.bytes_read = 0
        self.counts = ReadCounts()

    def __iter__(self) -> Iterator[Document | Sentence]:
        self.counts = ReadCounts()
        reader = FileReader(self.options, self.list_known_files())
        for item, _ in reader.read_files(self.files):
            self.bytes_read = reader.bytes_read
            reader.count_item(item, self.counts)
            if isinstance(item, Rejection):
                self.on_rejected(item)
                self.counts.stop_if_mostly_rejected(self.total_bytes, self.max_rejected)
            else:
                yield item
        self.bytes_read = reader.bytes_read

    def list_known_files(self) -> list[Path]:
        """Return the files of the corpus and the excluded files. An archive's copy of either is skipped."""
        return [*self.files, *list_files(*self.exclude)]

    def validate_rejection_rate(self) -> None:
        """Raise if the rejected fraction of records or bytes exceeds `max_rejected`."""
        self.counts.validate_rejection_rate(self.total_bytes, self.max_rejected)


def count_characters(text: Document | Sentence) -> int:
    """Return the length of a paragraph, or of the span that a sentence covers."""
    return text.ends[-1] - text.starts[0] if isinstance(text, Sentence) else len(text.text)


def batch_by_characters[Text: Document | Sentence](
    texts: Iterable[Text], batch_characters: int
) -> Iterator[list[Text]]:
    """Group consecutive `texts`. A batch ends once it has at least `batch_characters` characters."""
    batch: list[Text] = []
    character_count = 0
    for text in texts:
        batch.append(text)
        character_count += count_characters(text)
        if character_count >= batch_characters:
            yield batch
            batch = []
            character_count = 0
    if batch:
        yield batch
