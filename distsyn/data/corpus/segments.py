"""Divides UTF-8 text into segments, which decode and split into paragraphs independently of each other.

Each block of `BLOCK_BYTES`, except a file's first, contains at most one segment boundary. It depends on that block
alone, so a reader that starts anywhere in the file finds the same segments as one that starts at byte 0.
"""

import codecs
import io
import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import itemgetter
from typing import IO, NamedTuple

BLOCK_BYTES = 2**16  # More than a paragraph of `CHUNK_CHARS` characters in a script with 3 bytes per character.

_LINE_BOUNDARIES = (re.compile(rb"\n"),)
# In order of preference: paragraph, sentence and line, line, sentence, word.
_PARAGRAPH_BOUNDARIES = tuple(
    re.compile(pattern.encode())
    for pattern in (r"\n[ \t\r]*\n", "(?:[.!?][\"')]?|\u3002) ?\r?\n", r"\n", "[.!?] |\u3002", " ")
)


class TextPosition(NamedTuple):
    """A position in a decompressed file. A line ending counts as one character, and a byte order mark as none."""

    byte_offset: int = 0
    line_number: int = 1
    character_offset: int = 0

    def advance_by(self, length: TextLength) -> TextPosition:
        return TextPosition(
            self.byte_offset + length.byte_count,
            self.line_number + length.line_count,
            self.character_offset + length.character_count,
        )


class TextLength(NamedTuple):
    """The distance between two `TextPosition`s."""

    byte_count: int
    line_count: int
    character_count: int


class Segment(NamedTuple):
    start_byte: int
    fragments: Iterator[bytes]  # Valid until the next segment is requested.


def find_boundary(block: bytes, is_line_format: bool) -> int | None:
    """Return the offset in `block` at which a segment starts, if any. In a line format, a record is one line."""
    if len(block) < BLOCK_BYTES:  # The end of a file may be the middle of a short paragraph.
        return None
    for pattern in _LINE_BOUNDARIES if is_line_format else _PARAGRAPH_BOUNDARIES:
        if match := pattern.search(block):
            return match.end()
    return None


def iter_segments(stream: IO[bytes], start_byte: int, is_line_format: bool) -> Iterator[Segment]:
    """Yield the segments of `stream`, whose next byte is at the segment boundary `start_byte` of its file."""
    for segment_start, group in groupby(_iter_fragments(stream, start_byte, is_line_format), key=itemgetter(0)):
        yield Segment(segment_start, map(itemgetter(1), group))


def _iter_fragments(stream: IO[bytes], start_byte: int, is_line_format: bool) -> Iterator[tuple[int, bytes]]:
    """Yield consecutive byte strings, each with the start of its segment."""
    segment_start = start_byte
    byte_offset = start_byte
    while block := stream.read(BLOCK_BYTES - byte_offset % BLOCK_BYTES):
        boundary = find_boundary(block, is_line_format) if byte_offset else None
        yield segment_start, block[:boundary]
        if boundary is not None:
            segment_start = byte_offset + boundary
            yield segment_start, block[boundary:]
        byte_offset += len(block)


def decode_segment(segment: Segment) -> Iterator[str]:
    """Decode `segment` as `Source.open_text` does, with universal newlines and invalid bytes as surrogates."""
    codec = "utf-8" if segment.start_byte else "utf-8-sig"
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(codec)("surrogateescape"), translate=True)
    yield from map(decoder.decode, segment.fragments)
    yield decoder.decode(b"", final=True)


def measure_segments(segments: Iterable[Segment], copy_to: IO[bytes] | None = None) -> TextLength:
    """Consume `segments` and return their total length. Their bytes are also written to `copy_to`, if it is given."""
    byte_count = 0
    line_count = 0
    character_count = 0

    def count_fragment(fragment: bytes) -> bytes:
        nonlocal byte_count
        byte_count += len(fragment)
        if copy_to:
            copy_to.write(fragment)
        return fragment

    for segment in segments:
        for text in decode_segment(Segment(segment.start_byte, map(count_fragment, segment.fragments))):
            line_count += text.count("\n")
            character_count += len(text)
    return TextLength(byte_count, line_count, character_count)


def group_segments(segments: Iterable[Segment], group_bytes: int) -> Iterator[tuple[int, Iterator[Segment]]]:
    """Group segments by the interval of `group_bytes` that contains their boundary, and yield it with its index."""
    return groupby(segments, key=lambda segment: max(segment.start_byte - 1, 0) // group_bytes)
