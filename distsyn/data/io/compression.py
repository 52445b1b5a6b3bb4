"""Transparent decompression of gzip, bzip2, xz and zstd streams."""

import bz2
import gzip
import io
import lzma
import re
from collections.abc import Callable
from compression import zstd
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

PREFIX_BYTES = 2**16


class Codec(NamedTuple):
    suffixes: tuple[str, ...]
    signature: re.Pattern[bytes]
    open_stream: Callable[[IO[bytes]], Any]


_CODECS = (
    Codec((".gz", ".tgz"), re.compile(rb"\x1f\x8b\x08"), gzip.open),
    Codec((".bz2",), re.compile(rb"BZh[1-9]1AY&SY"), bz2.open),
    Codec((".xz", ".lzma"), re.compile(rb"\xfd7zXZ\x00"), lzma.open),
    Codec((".zst",), re.compile(rb"\x28\xb5\x2f\xfd"), zstd.open),
)
_COMPRESSION_SUFFIXES = re.compile(r"(?:\.(?:gz|bz2|xz|lzma|zst))+$", re.IGNORECASE)
_MAX_COMPRESSION_LAYERS = 3


def strip_compression_suffix(name: str) -> str:
    """Return `name` without its compression suffix: "train.csv.gz" becomes "train.csv"."""
    return _COMPRESSION_SUFFIXES.sub("", name)


def buffer_stream(stream: IO[bytes]) -> io.BufferedReader:
    """Wrap `stream` so that `peek()` returns its first `PREFIX_BYTES` bytes. Closing it closes `stream`."""
    return io.BufferedReader(cast(io.RawIOBase, stream), PREFIX_BYTES)


def open_file(file: Path) -> io.BufferedReader:
    """Open `file` so that `peek()` returns its first `PREFIX_BYTES` bytes."""
    return buffer_stream(io.FileIO(file))


def decompress_stream(name: str, stream: io.BufferedReader) -> io.BufferedReader:
    """Return the decompressed content of `stream`, or `stream` itself if it is not compressed.

    Args:
        name: The file name. Its suffix selects the codec if the content has no known signature.
        stream: An unread stream with a buffer of `PREFIX_BYTES`.
    """
    codec = _match_signature(stream) or _match_suffix(name)
    for _ in range(_MAX_COMPRESSION_LAYERS):
        if codec is None:
            break
        stream = buffer_stream(codec.open_stream(stream))
        codec = _match_signature(stream)
    return stream


def _match_signature(stream: io.BufferedReader) -> Codec | None:
    prefix = stream.peek()
    return next((codec for codec in _CODECS if codec.signature.match(prefix)), None)


def _match_suffix(name: str) -> Codec | None:
    return next((codec for codec in _CODECS if name.lower().endswith(codec.suffixes)), None)
