"""Opens input files as streams: decompressed, and with zip and tar archives expanded at any depth."""

import io
import os
import re
import shutil
import stat
import tarfile
import zipfile
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path, PurePath
from tempfile import SpooledTemporaryFile
from typing import IO

from distsyn.data.io.compression import (
    PREFIX_BYTES,
    buffer_stream,
    decompress_stream,
    open_file,
    strip_compression_suffix,
)
from distsyn.data.io.listing import FilePredicate, is_hidden, list_files, log_once
from distsyn.data.io.read_errors import ARCHIVE_ERRORS, translate_read_errors
from distsyn.data.io.signatures import UnsupportedFormat, identify_unsupported_format, identify_zip_document
from distsyn.errors import UserError

MAX_LINE_CHARS = 100_000_000
MAX_ARCHIVE_DEPTH = 8

_MAX_SPOOL_MEMORY_BYTES = 2**24
_MAX_REMEMBERED_MEMBERS = 200_000
_ZIP_SIGNATURE = b"PK\x03\x04"
_TAR_SIGNATURE = re.compile(rb".{257}ustar(?:\x00|  \x00)", re.DOTALL)
_ARCHIVE_SUFFIX = re.compile(r"\.(?:zip|tar|tgz|tbz2|txz)$", re.IGNORECASE)


@dataclass
class Source:
    """The decompressed content of one file or archive member.

    Attributes:
        name: The path for messages and document ids, followed by the member's path inside any archive.
        path: The file on disk that contains the source.
        stream: The content. It is valid until the next source is opened.
        zip_document_format: The document format, if the source is a zip container such as a Word file.
    """

    name: str
    path: Path
    stream: io.BufferedReader
    zip_document_format: UnsupportedFormat | None = None

    @cached_property
    def suffix(self) -> str:
        """The lower-case suffix, ignoring any compression suffix."""
        return PurePath(strip_compression_suffix(self.name)).suffix.lower()

    def peek(self) -> bytes:
        """Return the first 64 KiB of an unread source without consuming them."""
        with translate_read_errors(self.name):
            return self.stream.peek()

    @contextmanager
    def open_text(self, encoding: str = "utf-8", errors: str = "strict") -> Generator[IO[str]]:
        """Decode the source with universal newlines. The arguments are those of `open`."""
        text_stream = io.TextIOWrapper(self.stream, "utf-8-sig" if encoding == "utf-8" else encoding, errors)
        try:
            with translate_read_errors(self.name):
                yield text_stream
        finally:
            if not self.stream.closed:
                text_stream.detach()  # Otherwise, collecting the wrapper would close the file.

    @contextmanager
    def open_lines(self) -> Generator[Iterator[str]]:
        """Iterate over UTF-8 lines. A line longer than `MAX_LINE_CHARS` is an error, which bounds memory."""
        with self.open_text() as text_stream:
            yield self._read_bounded_lines(text_stream)

    def read_bytes(self, size: int = -1) -> bytes:
        """Read at most `size` bytes, or all of them."""
        with translate_read_errors(self.name):
            return self.stream.read(size)

    def _read_bounded_lines(self, text_stream: IO[str]) -> Iterator[str]:
        for line_number, line in enumerate(iter(partial(text_stream.readline, MAX_LINE_CHARS + 1), ""), 1):
            if len(line) > MAX_LINE_CHARS:
                raise UserError(
                    f"{self.name}:{line_number}: the line has over {MAX_LINE_CHARS:,} characters. "
                    "Write one record per line."
                )
            yield line.removeprefix("\ufeff")  # `cat` leaves the byte order marks of all but the first file mid-stream.


@dataclass(frozen=True)
class UnreadableSource:
    """A file, an archive member or the rest of an archive that cannot be opened."""

    name: str
    error: UserError


def read_sources(
    *paths: Path, exclude: Sequence[Path] = (), is_preferred: FilePredicate | None = None
) -> Iterator[Source]:
    """Yield every file and archive member under `paths` once. Read each source before requesting the next.

    The arguments are those of `list_files`.

    Raises:
        UserError: If a file or an archive cannot be opened.
    """
    files = list_files(*paths, exclude=exclude, is_preferred=is_preferred)
    opener = SourceOpener([*files, *list_files(*exclude)])
    for file in files:
        for source in opener.open_sources(file):
            if isinstance(source, UnreadableSource):
                raise source.error
            yield source


def is_zip(source: Source) -> bool:
    return source.peek().startswith(_ZIP_SIGNATURE) or source.suffix == ".zip"


def is_tar(source: Source) -> bool:
    return bool(_TAR_SIGNATURE.match(source.peek())) or source.suffix in (".tar", ".tgz")


def strip_archive_suffix(name: str) -> str:
    """Return `name` without its compression and archive suffixes: "a.tar.gz" becomes "a"."""
    return _ARCHIVE_SUFFIX.sub("", strip_compression_suffix(name))


class SourceOpener:
    """Opens the files of one input, and skips archive members that the input also contains in another form.

    Args:
        files: All files of the input, and those that were excluded from it. It is not iterated unless an archive is
            opened.
    """

    def __init__(self, files: Iterable[Path]) -> None:
        self._files = files
        self._member_hashes: set[int] = set()
        self._file_stream: io.BufferedReader | None = None

    @property
    def file_offset(self) -> int:
        """How many bytes of the current file on disk have been consumed."""
        return self._file_stream.tell() if self._file_stream and not self._file_stream.closed else 0

    def open_sources(self, file: Path) -> Iterator[Source | UnreadableSource]:
        """Yield `file` itself, or its members if it is an archive."""
        try:
            with translate_read_errors(str(file)):
                self._file_stream = open_file(file)
        except UserError as error:
            yield UnreadableSource(str(file), error)
            return
        with self._file_stream as file_stream:
            if file_stream.seekable():
                yield from self._expand_stream(str(file), file, lambda: file_stream, archive_names=())
            else:  # A pipe can be consumed only once, so listing it must not peek at it.
                yield Source(str(file), file, buffer_stream(file_stream))

    def _expand_stream(
        self, name: str, file: Path, open_stream: Callable[[], io.BufferedReader], archive_names: tuple[str, ...]
    ) -> Iterator[Source | UnreadableSource]:
        """`archive_names` are the archives that enclose the stream, outermost first."""
        try:
            with translate_read_errors(name, ARCHIVE_ERRORS):
                if len(archive_names) > MAX_ARCHIVE_DEPTH:
                    raise UserError(f"{name} is nested in over {MAX_ARCHIVE_DEPTH} archives. Extract it first.")
                stream = open_stream()
                if identify_unsupported_format(stream.peek()):  # For example, a Git LFS pointer named `a.zip`.
                    yield Source(name, file, stream)
                    return
                source = Source(name, file, decompress_stream(name, stream))
                if is_zip(source):
                    yield from self._expand_zip(source, archive_names)
                elif is_tar(source):
                    yield from self._expand_tar(source, archive_names)
                elif archive_names and self._is_duplicate_member(source, archive_names[-1]):
                    log_once(f"Skipped the members of {archive_names[-1]} that the input also contains elsewhere.")
                else:
                    yield source
        except UserError as error:
            yield UnreadableSource(name, error)

    def _expand_zip(self, source: Source, archive_names: tuple[str, ...]) -> Iterator[Source | UnreadableSource]:
        with ExitStack() as stack:
            stream: IO[bytes] = source.stream
            if stream is not self._file_stream:
                # Zip needs random access, and each backward seek would decompress the enclosing stream again.
                stream = stack.enter_context(SpooledTemporaryFile(_MAX_SPOOL_MEMORY_BYTES))
                shutil.copyfileobj(source.stream, stream)
            archive = stack.enter_context(zipfile.ZipFile(stream))
            source.zip_document_format = identify_zip_document(archive.namelist())
            if source.zip_document_format:
                yield source
                return
            for member_name in sorted(set(archive.namelist())):
                member = archive.getinfo(member_name)
                is_link = stat.S_ISLNK(member.external_attr >> 16)
                if not (member_name.endswith("/") or is_link or is_hidden(PurePath(member_name))):
                    yield from self._expand_member(source, member_name, partial(archive.open, member), archive_names)

    def _expand_tar(self, source: Source, archive_names: tuple[str, ...]) -> Iterator[Source | UnreadableSource]:
        with tarfile.open(fileobj=source.stream, mode="r:") as archive:
            while member := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]  # The list would grow with the archive.
                if member.isfile() and not is_hidden(PurePath(member.name)):
                    open_member = partial(archive.extractfile, member)
                    yield from self._expand_member(source, member.name, open_member, archive_names)
        # tarfile stops without an error at a damaged header, and at the end of the first of concatenated archives.
        while trailing_bytes := source.stream.read(PREFIX_BYTES):
            if trailing_bytes.strip(b"\0"):
                raise tarfile.ReadError("a member's header is damaged, or several tar archives are concatenated")

    def _expand_member(
        self,
        archive: Source,
        member_name: str,
        open_member: Callable[[], IO[bytes] | None],
        archive_names: tuple[str, ...],
    ) -> Iterator[Source | UnreadableSource]:
        def open_stream() -> io.BufferedReader:
            return buffer_stream(open_member() or io.BytesIO())

        name = f"{archive.name}/{member_name}"
        return self._expand_stream(name, archive.path, open_stream, (*archive_names, archive.name))

    @cached_property
    def _files_by_base_name(self) -> dict[str, Path]:
        return {os.path.normpath(strip_compression_suffix(str(file))): file for file in self._files}

    def _is_duplicate_member(self, member: Source, archive_name: str) -> bool:
        """Return whether `member` was extracted beside its archive, or already occurred in another compression."""
        member_name = strip_compression_suffix(member.name.removeprefix(f"{archive_name}/"))
        archive_stem = strip_archive_suffix(archive_name)
        prefix = member.peek()
        for extraction_directory in (archive_stem, archive_name.rpartition("/")[0] or "."):
            extracted_file = self._files_by_base_name.get(os.path.normpath(f"{extraction_directory}/{member_name}"))
            if extracted_file and extracted_file != member.path:
                with open_file(extracted_file) as stream:
                    if decompress_stream(extracted_file.name, stream).peek() == prefix:
                        return True

        member_hash = hash((os.path.normpath(f"{archive_stem}/{member_name}"), prefix))
        if member_hash in self._member_hashes:
            return True
        if len(self._member_hashes) == _MAX_REMEMBERED_MEMBERS:
            self._member_hashes.clear()
        self._member_hashes.add(member_hash)
        return False
