"""Reads the documents of one corpus file, in memory that does not grow with the file."""

import html
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, takewhile
from typing import IO, Any, NamedTuple

from pydantic import Field, PositiveInt, field_validator

from distsyn.config.base import Config
from distsyn.data.corpus import markup
from distsyn.data.corpus.paragraphs import (
    CHUNK_CHARS,
    INVALID_CHARACTER,
    Layout,
    describe_encoding_error,
    split_paragraphs,
)
from distsyn.data.corpus.segments import Segment, TextPosition, decode_segment, iter_segments
from distsyn.data.datasets import conllu
from distsyn.data.io.formats import BINARY_FORMATS, WEB_ARCHIVE_SIGNATURE, WIKITEXT_TITLE, FileFormat, detect_format
from distsyn.data.io.json_records import parse_json_line
from distsyn.data.io.read_errors import EncodingError, translate_read_errors
from distsyn.data.io.records import InvalidRow, Record, build_record, format_value
from distsyn.data.io.sources import Source
from distsyn.data.io.tables import read_table_rows
from distsyn.errors import UserError
from distsyn.sentence import Document, Rejection, Sentence


class RecordValues(NamedTuple):
    """The requested fields of the record that is the document `id`, as text. It precedes the record's paragraphs."""

    id: str
    values: dict[str, str]


type CorpusItem = Document | Sentence | Rejection  # A paragraph, a treebank sentence, or rejected input.
type ReaderItem = CorpusItem | RecordValues

EMPTY_DOCUMENT_REASON = "no text"

_LENGTH_LIMIT_NAME = "text.max_document_chars"
_DOC_START_TAG = re.compile(r"\s*<doc\b[^<>]*>", re.IGNORECASE)
_BARE_CARRIAGE_RETURN = re.compile(rb"\r[^\n]")
_ATTRIBUTE = re.compile(r'\s([\w-]+)="([^"]*)"')
_DOC_END_TAG = re.compile("</doc>", re.IGNORECASE)


class TextConfig(Config):
    """How the files of a raw text corpus are decoded and split into documents."""

    field: str = Field("text", description="JSON key or table column that contains a record's text.")
    layout: Layout = Field(
        "auto",
        description="Meaning of a single line break: a space (wrapped), or the end of a paragraph, sentence or "
        "document. `auto` chooses between wrapped and paragraph_per_line for each block of lines.",
    )
    encoding: str = Field("utf-8", description="Character encoding of the corpus files, by its Python codec name.")
    max_document_chars: PositiveInt = Field(
        10_000_000,
        description="Maximum length of a record or marked-up document; longer ones are rejected. Plain text files "
        "have no limit.",
    )

    @field_validator("encoding")
    @classmethod
    def _validate_encoding(cls, encoding: str) -> str:
        try:
            "".encode(encoding)
        except LookupError:
            raise ValueError("not an encoding that Python knows, such as utf-8, cp1252 or utf-16.") from None
        return encoding


class _Section(NamedTuple):
    line_number: int
    text: str


def _format_field(value: Any) -> str:
    """Return a record's value as valid Unicode: a string or a timestamp as it is, and any other value as JSON."""
    text = format_value(value) if isinstance(value, bool | list | dict) else str(value)
    return text.encode(errors="replace").decode()


class DocumentReader:
    """Reads the paragraphs, treebank sentences and rejections of one source, or of a part of it.

    A plain text file is one document with the id `name`. Any other document has the id `name:line`, where `line` is
    its first line. Iteration raises `UserError` if the source, or the rest of it, cannot be read.

    Args:
        name: The source's path relative to the corpus root.
        config: How to decode and split it.
        record_fields: The fields of each record to yield as `RecordValues`.
    """

    def __init__(self, name: str, config: TextConfig, record_fields: Sequence[str] = ()) -> None:
        self.name = name
        self.config = config
        self.record_fields = record_fields

    def detect_format(self, source: Source) -> FileFormat:
        if WEB_ARCHIVE_SIGNATURE.match(source.peek()):
            return FileFormat.WEB_ARCHIVE
        try:
            return detect_format(source, self.config.field, encoding=self.config.encoding)
        except EncodingError:
            raise UserError(describe_encoding_error(self.config.encoding)) from None

    def is_line_format(self, file_format: FileFormat) -> bool:
        """Return whether each line is a document."""
        is_document_per_line = file_format is FileFormat.TEXT and self.config.layout == "document_per_line"
        return is_document_per_line or file_format is FileFormat.JSON_LINES

    def supports_ranges(self, source: Source, file_format: FileFormat) -> bool:
        """Return whether `read_range` can read the unread `source`, which has `file_format`."""
        if file_format not in (FileFormat.TEXT, FileFormat.JSON_LINES) or self.config.encoding != "utf-8":
            return False
        prefix = source.peek()
        # No single range can establish that a file is empty, or find a line boundary without a line feed.
        has_text = bool(prefix.decode("utf-8-sig", "ignore").strip())
        return has_text and (b"\n" in prefix or not _BARE_CARRIAGE_RETURN.search(prefix))

    def read_source(
        self, source: Source, row_groups: range | None = None, is_segmented: bool = True
    ) -> Iterator[ReaderItem]:
        """Read an unread source.

        Args:
            source: The source.
            row_groups: Read only these row groups of a Parquet file.
            is_segmented: Whether paragraphs of plain text end at segment boundaries, as they do in `read_range`.
        """
        file_format = self.detect_format(source)
        if file_format in BINARY_FORMATS:
            from distsyn.data.io.columnar import read_columnar_rows  # pyarrow is slow to import.

            yield from self._read_rows(read_columnar_rows(source, file_format, row_groups))
        elif file_format is FileFormat.WEB_ARCHIVE:
            from distsyn.data.io.web_archives import read_web_archive_rows

            rows = read_web_archive_rows(source, self.config.field, self.config.max_document_chars)
            yield from self._read_rows(rows, "paragraph_per_line")
        elif is_segmented and self.supports_ranges(source, file_format):
            with translate_read_errors(source.name):
                yield from self.read_range(source.stream, file_format, TextPosition())
        else:
            with source.open_text(self.config.encoding, errors="surrogateescape") as stream:
                yield from self._read_text(file_format, iter(partial(stream.read, CHUNK_CHARS), ""))

    def read_range(
        self, stream: IO[bytes], file_format: FileFormat, start: TextPosition, stop_byte: float = float("inf")
    ) -> Iterator[ReaderItem]:
        """Read the segments from `start`, which is the position of `stream`, to the segment boundary `stop_byte`."""
        all_segments = iter_segments(stream, start.byte_offset, self.is_line_format(file_format))
        segments = takewhile(lambda segment: segment.start_byte < stop_byte, all_segments)
        if not self.is_line_format(file_format):
            return self._read_text_segments(segments, start.character_offset)
        lines = self._split_lines(chain.from_iterable(map(decode_segment, segments)))
        if file_format is FileFormat.JSON_LINES:
            return self._read_json_lines(lines, start.line_number)
        return self._read_line_documents(lines, start.line_number)

    def _read_text_segments(self, segments: Iterable[Segment], start_offset: int) -> Iterator[CorpusItem]:
        offset = start_offset

        def count_chunk(chunk: str) -> str:
            nonlocal offset
            offset += len(chunk)
            return chunk

        for segment in segments:
            chunks = map(count_chunk, decode_segment(segment))
            yield from split_paragraphs(self.name, chunks, self.config.layout, self.config.encoding, offset)

    def _read_text(self, file_format: FileFormat, chunks: Iterator[str]) -> Iterable[ReaderItem]:
        config = self.config
        lines = self._split_lines(chunks)
        match file_format:
            case FileFormat.JSON:
                raise UserError("a JSON array or multi-line JSON; convert it to JSON Lines, with one object per line")
            case FileFormat.MARKUP:
                raise UserError("HTML or XML; extract its text first")
            case FileFormat.CONLL:
                raise UserError("a CoNLL format other than CoNLL-U; convert it to CoNLL-U or plain text")
            case FileFormat.JSON_LINES:
                return self._read_json_lines(lines)
            case FileFormat.TABLE:
                rows = read_table_rows(self.name, lines, [config.field], config.max_document_chars, _LENGTH_LIMIT_NAME)
                return self._read_rows(rows)
            case FileFormat.CONLLU:
                return self._read_treebank(lines)
            case FileFormat.SGML:
                return self._read_sgml(lines)
            case FileFormat.WIKITEXT:
                return self._read_wikitext(lines)
            case _ if config.layout == "document_per_line":
                return self._read_line_documents(lines)
            case _:
                return self._split_paragraphs(self.name, chunks, config.layout)

    def _split_lines(self, chunks: Iterable[str]) -> Iterator[str]:
        """Yield lines. A line over `max_document_chars` is truncated to a length that still exceeds the limit."""
        line_chunks: list[str] = []
        character_count = 0
        for chunk in chunks:
            *line_ends, remainder = chunk.split("\n")
            for line_end in line_ends:
                yield "".join([*line_chunks, line_end, "\n"])
                line_chunks = []
                character_count = 0
            if character_count <= self.config.max_document_chars:
                line_chunks.append(remainder)
                character_count += len(remainder)
        if any(line_chunks):
            yield "".join(line_chunks)

    def _split_sections(self, lines: Iterable[str], start_pattern: re.Pattern[str]) -> Iterator[_Section]:
        """Yield the text from each line that matches `start_pattern` to the next, truncated as lines are."""
        start_line_number = 1
        section_lines: list[str] = []
        character_count = 0
        for line_number, line in enumerate(chain(lines, [""]), 1):
            if not line or start_pattern.match(line):
                text = "".join(section_lines)
                if text.strip():
                    yield _Section(start_line_number, text)
                start_line_number = line_number
                section_lines = []
                character_count = 0
            if character_count <= self.config.max_document_chars:
                section_lines.append(line)
                character_count += len(line)

    def _split_paragraphs(self, document_id: str, chunks: Iterable[str], layout: Layout) -> Iterator[CorpusItem]:
        paragraphs = split_paragraphs(document_id, chunks, layout, self.config.encoding)
        yield next(paragraphs, Rejection(document_id, 0, EMPTY_DOCUMENT_REASON))
        yield from paragraphs

    def _build_rejection(self, line_number: int, reason: str) -> Rejection:
        return Rejection(f"{self.name}:{line_number}", 0, reason)

    def _build_length_rejection(self, line_number: int) -> Rejection:
        return self._build_rejection(
            line_number, f"longer than {_LENGTH_LIMIT_NAME}, {self.config.max_document_chars:,}"
        )

    def _read_document(self, line_number: int, text: str, raw_length: int, layout: Layout) -> Iterable[CorpusItem]:
        """`raw_length` is the document's length before any markup was removed."""
        if raw_length > self.config.max_document_chars:
            return [self._build_length_rejection(line_number)]
        if invalid_character := INVALID_CHARACTER.search(text):
            return [
                self._build_rejection(line_number, describe_encoding_error(self.config.encoding, invalid_character[0]))
            ]
        return self._split_paragraphs(f"{self.name}:{line_number}", [text], layout)

    def _read_rows(self, rows: Iterable[Record | InvalidRow], layout: Layout | None = None) -> Iterator[ReaderItem]:
        for row in rows:
            if isinstance(row, Record):
                yield from self._select_values(row)
            yield from self._read_row(row, layout or self.config.layout)

    def _select_values(self, record: Record) -> list[RecordValues]:
        values = {name: record.get_value(name) for name in self.record_fields}
        texts = {name: _format_field(value) for name, value in values.items() if value is not None}
        return [RecordValues(f"{self.name}:{record.line_number}", texts)] if texts else []

    def _read_row(self, row: Record | InvalidRow, layout: Layout) -> Iterable[CorpusItem]:
        if isinstance(row, InvalidRow):
            return [self._build_rejection(row.line_number, row.reason)]
        field = self.config.field
        text = row.get_value(field)
        if text is None and row.has_field(field):
            return [self._build_rejection(row.line_number, EMPTY_DOCUMENT_REASON)]
        if not isinstance(text, str):
            reason = f"no text under {field!r}; set text.field to one of: {', '.join(row.fields)}"
            return [self._build_rejection(row.line_number, reason)]
        if "wiki?curid=" in str(row.fields.get("url")):
            clean_text = markup.clean_wikiextractor_text(text)
            return self._read_document(row.line_number, clean_text, len(text), "paragraph_per_line")
        return self._read_document(row.line_number, text, len(text), layout)

    def _read_line_documents(self, lines: Iterable[str], start_line_number: int = 1) -> Iterator[CorpusItem]:
        for line_number, line in enumerate(lines, start_line_number):
            if line.strip() or len(line) > self.config.max_document_chars:
                yield from self._read_document(line_number, line, len(line), self.config.layout)

    def _read_json_lines(self, lines: Iterable[str], start_line_number: int = 1) -> Iterator[ReaderItem]:
        for line_number, line in enumerate(lines, start_line_number):
            if len(line) > self.config.max_document_chars:
                yield self._build_length_rejection(line_number)
            elif line.strip():
                yield from self._read_rows([parse_json_line(self.name, line_number, line)])

    def _read_wikitext(self, lines: Iterable[str]) -> Iterator[CorpusItem]:
        for line_number, text in self._split_sections(lines, WIKITEXT_TITLE):
            yield from self._read_document(line_number, markup.clean_wikitext(text), len(text), "paragraph_per_line")

    def _read_sgml(self, lines: Iterable[str]) -> Iterator[ReaderItem]:
        for line_number, text in self._split_sections(lines, _DOC_START_TAG):
            start_tag = _DOC_START_TAG.match(text)
            end_tag = _DOC_END_TAG.search(text)
            text_outside_element = text[end_tag.end() :] if start_tag and end_tag else text
            if len(text) > self.config.max_document_chars:
                yield self._build_length_rejection(line_number)
            elif re.sub("<[^<>]*>", "", text_outside_element).strip():
                yield self._build_rejection(line_number, "text outside <doc> and </doc>; put each tag on its own line")
            elif start_tag:
                attributes = {name: html.unescape(value) for name, value in _ATTRIBUTE.findall(start_tag[0])}
                yield from self._select_values(build_record(self.name, line_number, attributes))
                body = text[start_tag.end() : end_tag.start()] if end_tag else ""
                yield from self._read_document(line_number, markup.clean_sgml(body), len(text), "paragraph_per_line")

    def _read_treebank(self, lines: Iterable[str]) -> Iterator[CorpusItem]:
        reader = conllu.TreebankReader(file=self.name, document_name=self.name)
        for block in conllu.split_blocks(lines):
            try:
                entry = reader.read_block(block)
                if invalid_character := INVALID_CHARACTER.search("".join([line.text for line in block])):
                    reason = describe_encoding_error(self.config.encoding, invalid_character[0])
                    raise UserError(f"{self.name}:{block[0].line_number}: {reason}")
            except UserError as error:
                yield Rejection(reader.document_id, reader.end_offset + 1, str(error))
            else:
                if entry:
                    yield entry.sentence
