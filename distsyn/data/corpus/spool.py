"""Copies a stream into one spool file for each unit, so that other workers can read the units meanwhile."""

import json
import os
import re
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from compression import zstd
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple, cast

from distsyn.data.corpus import segments
from distsyn.data.corpus.counts import ReadCounts
from distsyn.data.corpus.file_reader import FileReader, ReadOptions, build_source_rejection
from distsyn.data.corpus.plan import Stream, get_range_bytes, open_single_source
from distsyn.data.corpus.reader import count_characters
from distsyn.data.corpus.units import UnitContent, encode_content, encode_range_header
from distsyn.data.io.sources import Source
from distsyn.errors import UserError
from distsyn.sentence import Rejection
from distsyn.storage.atomic import write_atomically
from distsyn.storage.json_files import read_json, write_json
from distsyn.storage.temporaries import delete_stale_temporaries

MAX_UNIT_REJECTIONS = 100_000  # Bounds the memory of a unit that has little text.

_INDEX_NAME = "index.json"
_PART_NAME = re.compile(r"(\d+)-(\d+)\.zst")
_ZSTD_OPTIONS: dict[int, int] = {
    zstd.CompressionParameter.compression_level: 1,
    zstd.CompressionParameter.checksum_flag: 1,
}


class SpoolPart(NamedTuple):
    path: Path
    stop_byte: int  # The stream's bytes on disk up to the end of this part.


class Spool:
    """The directory of one stream's parts. Its index is written last, and still lists the parts once they are gone."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def list_parts(self) -> dict[int, SpoolPart]:
        """Return the parts that exist, by position. Unlike `stat`, a listing bypasses the attribute cache of NFS."""
        names = os.listdir(self.path) if self.path.is_dir() else []  # noqa: PTH208
        matches = filter(None, map(_PART_NAME.fullmatch, names))
        return {int(match[1]): SpoolPart(self.path / match[0], int(match[2])) for match in matches}

    def read_index(self) -> list[int] | None:
        """Return the `stop_byte` of every part, or None if the stream has not been read to its end."""
        index_path = self.path / _INDEX_NAME
        return read_json(index_path) if index_path.exists() else None

    def write_index(self, stop_bytes: Sequence[int]) -> None:
        write_json(self.path / _INDEX_NAME, stop_bytes)

    def delete_parts(self) -> None:
        """Delete the parts, and the temporaries of killed writers."""
        for part in self.list_parts().values():
            part.path.unlink(missing_ok=True)
        delete_stale_temporaries(self.path, locked_names=["*"])

    def get_part(self, part_index: int, stop_byte: int) -> SpoolPart:
        return SpoolPart(self.path / f"{part_index:06d}-{stop_byte}.zst", stop_byte)


class SpoolTask(NamedTuple):
    """The arguments of `spool_stream`.

    Attributes:
        stream: What to read.
        files: Its files.
        earlier_archives: Preceding files whose members these files may repeat, as `a.zip` may those of `a.tar`.
        known_files_path: A JSON list of the `known_files` of `FileReader`.
        unit_chars: The size of each part.
        options: How to read the files.
        spool: Where to write.
    """

    stream: Stream
    files: Sequence[Path]
    earlier_archives: Sequence[Path]
    known_files_path: Path
    unit_chars: int
    options: ReadOptions
    spool: Spool


def spool_stream(task: SpoolTask) -> list[int]:
    """Write the parts and the index of a stream, and return the index. Running it again writes the same files."""
    writer = _SpoolWriter(task)
    if not writer.copy_ranges():
        writer.write_items()
    task.spool.write_index(writer.stop_bytes)
    return writer.stop_bytes


def _iter_known_files(path: Path) -> Iterator[Path]:
    yield from map(Path, json.loads(path.read_text()))


class _DamageTolerantStream:
    """Reads whole lines of `source` until it is damaged, and then ends. `error` describes the damage."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.error: UserError | None = None
        self.next_block = self._read_block()

    def _read_block(self) -> bytes:
        try:
            return b"" if self.error else self.source.read_bytes(segments.BLOCK_BYTES)
        except UserError as error:
            self.error = error
            return b""

    def read(self, size: int = -1) -> bytes:
        """Return the next block, which is the `size` that `iter_segments` requests from byte 0."""
        block = self.next_block
        self.next_block = self._read_block()
        return block[: block.rfind(b"\n") + 1] if self.error else block


class _SpoolWriter:
    def __init__(self, task: SpoolTask) -> None:
        self.task = task
        self.reader = FileReader(task.options, _iter_known_files(task.known_files_path))
        self.stop_bytes: list[int] = []

    @contextmanager
    def _open_part(self, file_offset: int) -> Generator[IO[bytes]]:
        stream = self.task.stream
        stop_byte = min(max(file_offset - stream.start_byte, *self.stop_bytes[-1:], 0), stream.input_bytes)
        part = self.task.spool.get_part(len(self.stop_bytes), stop_byte)
        with write_atomically(part.path) as path, zstd.open(path, "wb", options=_ZSTD_OPTIONS) as file:
            yield cast(IO[bytes], file)
        self.stop_bytes.append(stop_byte)

    def _write_content(self, content: UnitContent, file_offset: int) -> None:
        # The reader of a damaged row group reports the whole file.
        content.counts.unreadable_bytes = min(content.counts.unreadable_bytes, self.task.stream.input_bytes)
        with self._open_part(file_offset) as file:
            file.write(encode_content(content))

    def write_items(self) -> None:
        """Read the stream's items. A part ends before the first text that follows `unit_chars` characters."""
        task = self.task
        reader = self.reader
        for archive in task.earlier_archives:
            deque(reader.opener.open_sources(archive), maxlen=0)
        content = UnitContent()
        character_count = 0
        for item, record_values in reader.read_files(task.files, task.stream.row_groups):
            is_full = character_count >= task.unit_chars and not isinstance(item, Rejection)
            if is_full or len(content.rejections) == MAX_UNIT_REJECTIONS:
                self._write_content(content, reader.bytes_read)
                content = UnitContent(counts=ReadCounts(last_document_id=content.counts.last_document_id))
                character_count = 0
            content.append_item(item, record_values)
            reader.count_item(item, content.counts)
            if not isinstance(item, Rejection):
                character_count += count_characters(item)
        if content.texts or content.rejections:
            self._write_content(content, reader.bytes_read)

    def copy_ranges(self) -> bool:
        """If the stream is one compressed file that supports ranges, only decompress it, and return True."""
        task = self.task
        range_bytes = get_range_bytes(task.unit_chars, task.options)
        if len(task.files) > 1 or task.stream.row_groups or not range_bytes:
            return False
        (path,) = task.files
        with open_single_source(path, task.options) as opened:
            if not (opened and opened.supports_ranges):
                return False
            reader = task.options.create_document_reader(path)
            stream = _DamageTolerantStream(opened.source)
            all_segments = segments.iter_segments(cast(IO[bytes], stream), 0, reader.is_line_format(opened.file_format))
            relative_path = os.path.relpath(path, task.options.root)
            position = segments.TextPosition()
            for _, group in segments.group_segments(all_segments, range_bytes):
                with self._open_part(opened.file.tell()) as file:
                    file.write(encode_range_header(relative_path, opened.file_format, position))
                    position = position.advance_by(segments.measure_segments(group, copy_to=file))
        if stream.error:
            rejection = build_source_rejection(str(path), reader.name, stream.error)
            content = UnitContent(rejections=[rejection], counts=ReadCounts(unreadable_bytes=task.stream.input_bytes))
            content.counts.count_item(rejection, reader.name)
            self._write_content(content, task.stream.input_bytes)
        return True
