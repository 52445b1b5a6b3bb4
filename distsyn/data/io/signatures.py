"""Names the file formats that distsyn does not read, so that they are never parsed as text."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import puremagic


class UnsupportedFormat(NamedTuple):
    description: str
    remedy: str


_EXTRACT_TEXT = "Extract its text to plain text or JSON Lines first"
_EXPORT_TABLE = "Export it as Parquet, JSON Lines or CSV"
_SAVE_AS_CSV = "Save it as CSV with the UTF-8 encoding"
_REPACK = "Extract it, or repack it with zip, tar, gzip, bzip2, xz or zstd"

# Formats that look like text, that puremagic does not know, or that have a specific remedy.
_FORMATS_BY_SIGNATURE = {
    rb"WARC/\d\.\d+\r?\n": UnsupportedFormat("a WARC or WET web archive", "Only a corpus can have this format"),
    rb"filedesc://": UnsupportedFormat("an ARC web archive", _EXTRACT_TEXT),
    rb"\{\\rtf": UnsupportedFormat("an RTF document", _EXTRACT_TEXT),
    rb"%PDF-\d": UnsupportedFormat("a PDF document", _EXTRACT_TEXT),
    rb"%!PS": UnsupportedFormat("a PostScript document", _EXTRACT_TEXT),
    rb"version https://git-lfs\.": UnsupportedFormat("a Git LFS pointer", "Run `git lfs pull` to fetch its content"),
    rb"\xd0\xcf\x11\xe0": UnsupportedFormat(
        "a legacy Microsoft Office document or spreadsheet (.doc, .xls, .ppt)", "Save it as plain text or CSV"
    ),
    rb"SQLite format 3\x00": UnsupportedFormat("an SQLite database", _EXPORT_TABLE),
    rb".{8}DUCK.\x00": UnsupportedFormat("a DuckDB database", _EXPORT_TABLE),
    rb"\x80[\x02-\x05]|\([ld]p0\n": UnsupportedFormat("a Python pickle", _EXPORT_TABLE),
    rb"\x93NUMPY": UnsupportedFormat("a NumPy array", _EXPORT_TABLE),
    rb"\x89HDF\r\n": UnsupportedFormat("an HDF5 file", _EXPORT_TABLE),
    rb"Obj\x01": UnsupportedFormat("an Avro file", _EXPORT_TABLE),
    rb"ORC[\x00-\x08\x0b-\x1f]|ORC\n[\x00-\x1f]*\x00": UnsupportedFormat("an ORC file", _EXPORT_TABLE),
    rb"FEA1\x00": UnsupportedFormat("a Feather version 1 file", _EXPORT_TABLE),
    rb"7z\xbc\xaf\x27\x1c": UnsupportedFormat("a 7z archive", _REPACK),
    rb"Rar!\x1a\x07": UnsupportedFormat("a RAR archive", _REPACK),
    rb"\x04\x22\x4d\x18": UnsupportedFormat("an LZ4 file", _REPACK),
    rb"\x1f\x9d": UnsupportedFormat("a Unix compress (.Z) file", _REPACK),
}
_SIGNATURES = re.compile(
    rb"(?:\xef\xbb\xbf)?[\r\n]*(?:" + b"|".join(b"(%b)" % signature for signature in _FORMATS_BY_SIGNATURE) + b")",
    re.DOTALL,
)

_ZIP_DOCUMENTS_BY_MEMBER = {
    "word/document.xml": UnsupportedFormat("a Word document", _EXTRACT_TEXT),
    "xl/workbook.xml": UnsupportedFormat("an Excel spreadsheet", _SAVE_AS_CSV),
    "xl/workbook.bin": UnsupportedFormat("an Excel spreadsheet", _SAVE_AS_CSV),
    "ppt/presentation.xml": UnsupportedFormat("a PowerPoint presentation", _EXTRACT_TEXT),
    "[Content_Types].xml": UnsupportedFormat("a Microsoft Office document", _EXTRACT_TEXT),
    "META-INF/container.xml": UnsupportedFormat("an EPUB book", _EXTRACT_TEXT),
    "content.xml": UnsupportedFormat("an OpenDocument text or spreadsheet", "Save it as plain text or CSV"),
    "Index/Document.iwa": UnsupportedFormat("an Apple iWork document or spreadsheet", "Save it as plain text or CSV"),
}
_MIN_SIGNATURE_BYTES = 3  # Shorter signatures match arbitrary binary data too often.


def identify_unsupported_format(prefix: bytes) -> UnsupportedFormat | None:
    """Return the unsupported format whose signature starts `prefix`, if any. It never matches ordinary text."""
    match = _SIGNATURES.match(prefix)
    if match is None or match.lastindex is None:
        return None
    return list(_FORMATS_BY_SIGNATURE.values())[match.lastindex - 1]


def identify_binary_format(prefix: bytes) -> UnsupportedFormat:
    """Name the format of a file that is known to be binary.

    Text must not be passed: puremagic would take a sentence that starts with "ID3" for an MP3 file.
    """
    if re.match(rb"\d+ \d+\n|\xba\x16\x4f\x2f", prefix):
        return UnsupportedFormat("a word2vec or fastText binary model", "Use its text format (.vec or .txt)")
    try:
        matches = puremagic.magic_string(prefix)
    except puremagic.PureError:
        matches = []
    names = [
        match.name for match in matches if match.name and len(match.byte_match.strip(b"\0")) >= _MIN_SIGNATURE_BYTES
    ]
    description = f"a binary file ({names[0]})" if names else "a binary file of an unknown format"
    return UnsupportedFormat(description, "Convert it to a text format or Parquet, or remove it from the input")


def identify_zip_document(member_names: Sequence[str]) -> UnsupportedFormat | None:
    """Return the document format of a zip container with these members, or None for an ordinary archive."""
    if any(name.endswith("/data.pkl") for name in member_names) and any(
        name.endswith("/version") for name in member_names
    ):
        return UnsupportedFormat("a PyTorch pickle", _EXPORT_TABLE)
    for member_name, document_format in _ZIP_DOCUMENTS_BY_MEMBER.items():
        # OpenDocument's `content.xml` is too common a name to identify the format alone.
        if member_name in member_names and (member_name != "content.xml" or "mimetype" in member_names):
            return document_format
    return None
