"""Detects a source's format from its first bytes and its suffix, for corpora, task data and cloze questions."""

import codecs
import re
from collections.abc import Sequence
from enum import Enum

from distsyn.data.io.read_errors import EncodingError
from distsyn.data.io.signatures import UnsupportedFormat, identify_binary_format, identify_unsupported_format
from distsyn.data.io.sources import Source
from distsyn.data.io.table_header import starts_with_table
from distsyn.errors import UserError


class FileFormat(Enum):
    """The formats that `detect_format` distinguishes. Each value is the name used in messages."""

    PARQUET = "Parquet"
    ARROW = "Arrow"
    JSON = "JSON"
    JSON_LINES = "JSON Lines"
    TABLE = "CSV or TSV"
    CONLLU = "CoNLL-U"
    CONLL = "CoNLL"  # Any other format with one word per line, such as the unified factuality format.
    SGML = "SGML"
    MARKUP = "HTML or XML"
    WIKITEXT = "WikiText"
    TEXT = "plain text"
    WEB_ARCHIVE = "WARC or WET"  # Only for corpora: `detect_format` reports it as unsupported.


BINARY_FORMATS = frozenset({FileFormat.PARQUET, FileFormat.ARROW})
RECORD_FORMATS = BINARY_FORMATS | {FileFormat.JSON, FileFormat.JSON_LINES, FileFormat.TABLE}

ARROW_FILE_SIGNATURE = b"ARROW1\0\0"
WEB_ARCHIVE_SIGNATURE = re.compile(rb"(?:\xef\xbb\xbf)?\s*WARC/\d\.\d+[ \t]*[\r\n]")
CONLLU_ROW = re.compile(r"\d{1,9}(?:[-.]\d{1,9})?(?:\t[^\t\n]*){9}")
WIKITEXT_TITLE = re.compile(r" ?= [^=].* = ?$")

_SAMPLE_CHARS = 20_000
_JSON_SAMPLE_LINES = 5
_CONLL_SAMPLE_LINES = 100
_ARROW_STREAM_SIGNATURE = re.compile(rb"\xff\xff\xff\xff...\x00", re.DOTALL)
_PARQUET_SIGNATURE = b"PAR1\x15"
_JSON_OBJECT = re.compile(r'\{\s*"[^"]*"\s*:')
_JSON_ARRAY_OF_OBJECTS = re.compile(r'\[\s*\{\s*"')
_FACTUALITY_ROW = re.compile(r"0[\t ]+\S+[\t ]+(?:_|[-+\u2212]?[\d.,]+)[\t ]+\S+[\t ]+-?\d+[\t ]+\S")
_CONTROL_BYTES = bytes([*range(9), *range(14, 26), *range(28, 32)])
_WIDE_BYTE_ORDER_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)


def detect_format(source: Source, *columns: str, encoding: str = "utf-8") -> FileFormat:
    """Detect the format of an unread source without consuming it.

    Args:
        source: The source to inspect.
        columns: Column names. A file with any suffix is a table if its header names one of them.
        encoding: The encoding of text formats.

    Raises:
        UserError: If the source is in a format that distsyn does not read. The message names the format.
        EncodingError: If the source is UTF-16 or UTF-32 text and `encoding` is not.
    """
    prefix = source.peek()
    unsupported_format = source.zip_document_format or identify_unsupported_format(prefix)
    if unsupported_format:
        raise _build_format_error(source, unsupported_format)
    if prefix.startswith(ARROW_FILE_SIGNATURE) or _ARROW_STREAM_SIGNATURE.match(prefix):
        return FileFormat.ARROW
    if prefix.startswith(_PARQUET_SIGNATURE) or source.suffix == ".parquet":
        return FileFormat.PARQUET
    return _detect_text_format(_decode_sample(source, encoding), source.suffix, columns)


def require_text_format(source: Source, expected_format: str) -> None:
    """Raise a `UserError` that names the format of `source` if it is binary, JSON or markup.

    Args:
        source: An unread source.
        expected_format: The line-oriented format that the caller reads, for the message.
    """
    file_format = detect_format(source)
    if file_format in BINARY_FORMATS | {FileFormat.JSON, FileFormat.JSON_LINES, FileFormat.MARKUP}:
        raise UserError(f"{source.name} is {file_format.value}, but {expected_format} is expected. Convert it.")


def _build_format_error(source: Source, unsupported_format: UnsupportedFormat) -> UserError:
    description, remedy = unsupported_format
    return UserError(f"{source.name} is {description}, which distsyn does not read. {remedy}.")


def _decode_sample(source: Source, encoding: str) -> str:
    """Decode the start of `source` with universal newlines, and raise if it is not text."""
    prefix = source.peek()
    is_wide_encoding = codecs.lookup(encoding).name.startswith(("utf-16", "utf-32"))
    if not is_wide_encoding and _is_wide_text(prefix):
        raise EncodingError(f"{source.name} is not UTF-8, but UTF-16 or UTF-32. Save it with the UTF-8 encoding.")
    sample = prefix.decode(encoding, "replace")[:_SAMPLE_CHARS].removeprefix("\ufeff")
    has_many_nulls = sample.count("\0") > max(3, len(sample) // 1000)
    if has_many_nulls or (not is_wide_encoding and "\ufffd" in sample and _has_many_control_bytes(prefix)):
        raise _build_format_error(source, identify_binary_format(prefix))
    return sample.replace("\r\n", "\n").replace("\r", "\n") if "\r" in sample else sample


def _is_wide_text(prefix: bytes) -> bool:
    """Return whether `prefix` has a UTF-16 or UTF-32 byte order mark, or starts as ASCII does in UTF-16."""
    return prefix.startswith(_WIDE_BYTE_ORDER_MARKS) or bool(re.match(rb"\0?(?:[\t\n\r -~]\0){4}", prefix))


def _has_many_control_bytes(prefix: bytes) -> bool:
    control_byte_count = len(prefix) - len(prefix.translate(None, _CONTROL_BYTES))
    return control_byte_count > max(3, len(prefix) // 25)


def _detect_text_format(sample: str, suffix: str, columns: Sequence[str]) -> FileFormat:
    content = sample.lstrip()
    first_line = content.partition("\n")[0]
    json_format = _detect_json_format(content, suffix)
    if json_format:
        return json_format
    if re.match(r"(?i)<(\?xml|!doctype|html)\b", first_line) and not _has_doc_element(content):
        return FileFormat.MARKUP
    lines = content.split("\n", _CONLL_SAMPLE_LINES)[:_CONLL_SAMPLE_LINES]
    rows = [line for line in lines if line.strip() and not line.startswith("#")]
    if rows and _FACTUALITY_ROW.match(rows[0]):
        return FileFormat.CONLL
    if suffix in (".csv", ".tsv"):
        return FileFormat.TABLE
    if suffix == ".conllu" or _is_conllu(rows):
        return FileFormat.CONLLU
    if suffix == ".conll":
        return FileFormat.CONLL
    if first_line.startswith("<") and _has_doc_element(content):
        return FileFormat.SGML
    if first_line.startswith("<") and suffix in (".html", ".htm", ".xhtml", ".xml"):
        return FileFormat.MARKUP
    if WIKITEXT_TITLE.match(first_line):
        return FileFormat.WIKITEXT
    return FileFormat.TABLE if starts_with_table(sample, columns) else FileFormat.TEXT


def _is_conllu(rows: Sequence[str]) -> bool:
    """Return whether the first row has CoNLL-U's columns or, in case that row is malformed, most rows do."""
    matches = [CONLLU_ROW.match(row) is not None for row in rows]
    return bool(matches) and (matches[0] or 2 * sum(matches) > len(matches))


def _has_doc_element(content: str) -> bool:
    return re.search(r"(?im)^[^\S\n]*<doc\b", content) is not None


def _detect_json_format(content: str, suffix: str) -> FileFormat | None:
    """Distinguish multi-line JSON values from JSON Lines, whose first row may be malformed."""
    lines = [line.strip() for line in content.split("\n", _JSON_SAMPLE_LINES)[:_JSON_SAMPLE_LINES] if line.strip()]
    if not lines:
        return FileFormat.JSON_LINES if suffix in (".json", ".jsonl", ".ndjson") else None
    first_line, *later_lines = lines
    later_object_count = sum(_JSON_OBJECT.match(line) is not None for line in later_lines)
    has_json_suffix = suffix in (".json", ".jsonl", ".ndjson")

    if _JSON_ARRAY_OF_OBJECTS.match(content) or (suffix == ".json" and first_line.startswith("[")):
        is_malformed_row = first_line.endswith("]") and later_object_count > 0
        return FileFormat.JSON_LINES if is_malformed_row else FileFormat.JSON
    if _JSON_OBJECT.match(content) or (has_json_suffix and first_line.startswith("{")):
        continues_on_next_line = bool(later_lines) and not first_line.endswith("}")
        if continues_on_next_line and (first_line.endswith(("{", "[")) or not later_object_count):
            return FileFormat.JSON
        return FileFormat.JSON_LINES
    if has_json_suffix or (later_object_count == len(later_lines) > 1 and suffix not in (".csv", ".tsv")):
        return FileFormat.JSON_LINES
    return None
