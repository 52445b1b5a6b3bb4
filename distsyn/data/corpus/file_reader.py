"""Reads consecutive files of a corpus, and turns an unreadable one into a rejection."""

import os
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from distsyn.data.corpus.counts import ReadCounts, get_position
from distsyn.data.corpus.documents import CorpusItem, DocumentReader, ReaderItem, RecordValues, TextConfig
from distsyn.data.io.sources import SourceOpener, UnreadableSource
from distsyn.errors import UserError
from distsyn.sentence import Rejection

_SAMPLE_BLOCK_CHARS = 5000


class SampledItem(NamedTuple):
    item: CorpusItem
    record_values: dict[str, str]


class ReadOptions(NamedTuple):
    """Everything but the files that determines a corpus's items.

    Attributes:
        config: How to decode and split the files.
        root: The directory that document ids are relative to.
        sample_fraction: The fraction of the text to read, as a deterministic random sample.
        record_fields: The fields of each record to yield with its items.
        is_segmented: Whether paragraphs end at segment boundaries. In release 0.1.0 they did not.
    """

    config: TextConfig
    root: str
    sample_fraction: float = 1
    record_fields: tuple[str, ...] = ()
    is_segmented: bool = True

    def create_document_reader(self, path: str | Path) -> DocumentReader:
        """Return the reader of the file or archive member `path`."""
        name = os.fsencode(os.path.relpath(path, self.root)).decode(errors="backslashreplace")
        return DocumentReader(name, self.config, self.record_fields)

    def sample_items(self, items: Iterable[ReaderItem]) -> Iterator[SampledItem]:
        """Yield the items that are in the sample, each with its record's values."""
        record = RecordValues("", {})
        for item in items:
            if isinstance(item, RecordValues):
                record = item
            elif self.sample_fraction == 1 or self._is_sampled(item):
                yield SampledItem(item, record.values if record.id == get_position(item)[0] else {})

    def _is_sampled(self, item: CorpusItem) -> bool:
        document_id, offset = get_position(item)
        block_hash = zlib.crc32(f"{offset // _SAMPLE_BLOCK_CHARS} {document_id}".encode())
        return block_hash < self.sample_fraction * 2**32


def build_source_rejection(source_name: str, relative_name: str, error: UserError) -> Rejection:
    """Return the rejection of a file or archive member whose reader raised `error`."""
    return Rejection(relative_name, 0, str(error).removeprefix(f"{source_name} is "))


class FileReader:
    """Reads files in order.

    Args:
        options: How to read them.
        known_files: The `files` of `SourceOpener`.

    Attributes:
        bytes_read: How many bytes on disk have been consumed.
    """

    def __init__(self, options: ReadOptions, known_files: Iterable[Path]) -> None:
        self.options = options
        self.opener = SourceOpener(known_files)
        self.bytes_read = 0
        self._source_name = ""
        self._uncounted_bytes = 0  # Of unreadable sources.

    def read_files(self, files: Iterable[Path], row_groups: range | None = None) -> Iterator[SampledItem]:
        """Yield the sampled items of `files`, or of the `row_groups` of one Parquet file."""
        for file in files:
            yield from self.options.sample_items(self._read_file(file, row_groups))

    def count_item(self, item: CorpusItem, counts: ReadCounts) -> None:
        """Add the item that was yielded last to `counts`."""
        counts.count_item(item, self._source_name)
        counts.unreadable_bytes += self._uncounted_bytes
        self._uncounted_bytes = 0

    def _read_file(self, file: Path, row_groups: range | None) -> Iterator[ReaderItem]:
        opener = self.opener
        file_start = self.bytes_read
        file_end = file_start + file.stat().st_size
        for source in opener.open_sources(file):
            source_start = self.bytes_read
            reader = self.options.create_document_reader(source.name)
            self._source_name = reader.name
            try:
                if isinstance(source, UnreadableSource):
                    raise source.error
                for item in reader.read_source(source, row_groups, self.options.is_segmented):
                    self.bytes_read = max(self.bytes_read, file_start + opener.file_offset)
                    yield item
            except UserError as error:
                is_member = source.name != str(file)
                self.bytes_read = max(source_start, file_start + opener.file_offset) if is_member else file_end
                self._uncounted_bytes += self.bytes_read - source_start
                yield build_source_rejection(source.name, reader.name, error)
        self.bytes_read = file_end
