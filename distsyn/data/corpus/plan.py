"""Divides a corpus into byte ranges, which can be read in any order, and streams, which one worker must read.

The driver plans scans from file sizes alone. Workers run them, to detect each large file's format and to count the
lines and characters that precede each range.
"""

from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import takewhile
from pathlib import Path
from typing import IO, NamedTuple

from distsyn.data.corpus import segments
from distsyn.data.corpus.file_reader import ReadOptions
from distsyn.data.corpus.segments import TextLength, TextPosition
from distsyn.data.corpus.units import ByteRange
from distsyn.data.io.compression import decompress_stream, open_file
from distsyn.data.io.formats import FileFormat
from distsyn.data.io.read_errors import translate_read_errors
from distsyn.data.io.sources import Source, is_tar, is_zip
from distsyn.errors import UserError

UNITS_PER_SCAN = 32
UNITS_PER_STREAM = 16  # Small files and row groups are joined up to this size. Each stream ends with a partial unit.


class ScanTask(NamedTuple):
    file_index: int
    start_byte: int
    stop_byte: int


class ScanResult(NamedTuple):
    """The ranges that start in a `ScanTask`, or the row groups of its file. Both are empty for other formats."""

    format_name: str = ""
    range_lengths: Sequence[Sequence[int]] = ()  # The fields of `TextLength`.
    row_group_sizes: Sequence[int] = ()


class Stream(NamedTuple):
    """Consecutive files, or consecutive row groups of one Parquet file.

    Attributes:
        file_indices: The files, by their position in the corpus.
        input_bytes: The stream's size on disk.
        row_groups: The row groups, if the stream is a part of a file.
        start_byte: The size of the preceding row groups.
    """

    file_indices: range
    input_bytes: int
    row_groups: range | None = None
    start_byte: int = 0


def get_range_bytes(unit_chars: int, options: ReadOptions) -> int:
    """Return the size of a range that yields about `unit_chars` characters, in whole blocks. It may be 0."""
    block_count = unit_chars / options.sample_fraction / segments.BLOCK_BYTES
    return round(block_count) * segments.BLOCK_BYTES if block_count >= 1 and options.is_segmented else 0


def plan_scans(file_sizes: Sequence[int], range_bytes: int) -> list[ScanTask]:
    """Return the scans of the files that are large enough to divide."""
    scan_bytes = range_bytes * UNITS_PER_SCAN
    return [
        ScanTask(file_index, start_byte, start_byte + scan_bytes)
        for file_index, size in enumerate(file_sizes)
        if range_bytes and size >= 2 * range_bytes
        for start_byte in range(0, size, scan_bytes)
    ]


class SingleSource(NamedTuple):
    """An open file that is not an archive."""

    file: IO[bytes]  # The file on disk. It is `source.stream`, unless the file is compressed.
    source: Source
    file_format: FileFormat
    supports_ranges: bool


@contextmanager
def open_single_source(path: Path, options: ReadOptions) -> Generator[SingleSource | None]:
    """Open `path` and detect its format. Yields None if it is an archive, or if `FileReader` would reject it."""
    reader = options.create_document_reader(path)
    opened = None
    with ExitStack() as stack:
        with suppress(UserError), translate_read_errors(str(path)):
            if path.is_file():  # A pipe can be read only once.
                file = stack.enter_context(open_file(path))
                source = Source(str(path), path, decompress_stream(path.name, file))
                if not (is_zip(source) or is_tar(source)):
                    file_format = reader.detect_format(source)
                    opened = SingleSource(file, source, file_format, reader.supports_ranges(source, file_format))
        yield opened


def scan_file(path: Path, task: ScanTask, range_bytes: int, options: ReadOptions) -> ScanResult:
    """Run `task` on its file `path`."""
    with open_single_source(path, options) as opened:
        if not opened or opened.source.stream is not opened.file:
            return ScanResult()
        if opened.supports_ranges:
            is_line_format = options.create_document_reader(path).is_line_format(opened.file_format)
            lengths = _measure_ranges(opened.source, task, range_bytes, is_line_format)
            return ScanResult(opened.file_format.name, lengths)
        if opened.file_format is FileFormat.PARQUET and task.start_byte == 0:
            from distsyn.data.io.columnar import read_row_group_sizes  # pyarrow is slow to import.

            return ScanResult(row_group_sizes=read_row_group_sizes(opened.source))
    return ScanResult()


def _measure_ranges(source: Source, task: ScanTask, range_bytes: int, is_line_format: bool) -> list[TextLength]:
    start_byte = _find_first_boundary(source, task, is_line_format) if task.start_byte else 0
    if start_byte is None:
        return []
    source.stream.seek(start_byte)
    all_segments = segments.iter_segments(source.stream, start_byte, is_line_format)
    task_segments = takewhile(lambda segment: segment.start_byte <= task.stop_byte, all_segments)
    return [segments.measure_segments(group) for _, group in segments.group_segments(task_segments, range_bytes)]


def _find_first_boundary(source: Source, task: ScanTask, is_line_format: bool) -> int | None:
    source.stream.seek(task.start_byte)
    for block_start in range(task.start_byte, task.stop_byte, segments.BLOCK_BYTES):
        boundary = segments.find_boundary(source.stream.read(segments.BLOCK_BYTES), is_line_format)
        if boundary is not None:
            return block_start + boundary
    return None


def iter_plan(
    files: Sequence[Path], file_sizes: Sequence[int], scans: Mapping[int, Sequence[ScanResult]], stream_bytes: float
) -> Iterator[ByteRange | Stream]:
    """Yield the corpus's ranges and streams, in input order.

    Args:
        files: The corpus's files.
        file_sizes: Their sizes.
        scans: The results of `plan_scans`, in order, by file index.
        stream_bytes: The size up to which files and row groups are joined.
    """
    start_index = 0  # Of the files that are not yet in a stream.
    for stop_index in [*sorted(scans), len(files)]:
        for indices in _group_by_size(file_sizes, range(start_index, stop_index), stream_bytes):
            yield Stream(indices, sum(file_sizes[indices.start : indices.stop]))
        if stop_index < len(files):
            yield from _divide_file(
                files[stop_index], stop_index, file_sizes[stop_index], scans[stop_index], stream_bytes
            )
        start_index = stop_index + 1


def _divide_file(
    path: Path, file_index: int, size: int, scans: Sequence[ScanResult], stream_bytes: float
) -> Iterator[ByteRange | Stream]:
    file_indices = range(file_index, file_index + 1)
    row_group_sizes = scans[0].row_group_sizes
    if all(scan.format_name for scan in scans):
        position = TextPosition()
        for scan in scans:
            for length in scan.range_lengths:
                stop = position.advance_by(TextLength(*length))
                yield ByteRange(path, FileFormat[scan.format_name], position, stop.byte_offset)
                position = stop
        if position.byte_offset != size:
            raise UserError(f"{path} changed while it was read. Wait until it is complete, and run the command again.")
    elif row_group_sizes:
        start_byte = 0
        for row_groups in _group_by_size(row_group_sizes, range(len(row_group_sizes)), stream_bytes):
            is_last = row_groups.stop == len(row_group_sizes)
            input_bytes = size - start_byte if is_last else sum(row_group_sizes[row_groups.start : row_groups.stop])
            yield Stream(file_indices, input_bytes, row_groups, start_byte)
            start_byte += input_bytes
    else:
        yield Stream(file_indices, size)


def _group_by_size(sizes: Sequence[int], indices: range, group_bytes: float) -> Iterator[range]:
    """Divide `indices` into ranges, each of which ends once its `sizes` add up to `group_bytes`."""
    start_index = indices.start
    byte_count = 0
    for index in indices:
        byte_count += sizes[index]
        if byte_count >= group_bytes or index == indices[-1]:
            yield range(start_index, index + 1)
            start_index = index + 1
            byte_count = 0
