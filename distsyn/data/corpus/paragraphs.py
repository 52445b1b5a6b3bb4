"""Splits a document into paragraphs, which no sentence crosses, and rejects spans that cannot be text."""

import re
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from distsyn.sentence import Document, Rejection

Layout = Literal["auto", "wrapped", "paragraph_per_line", "sentence_per_line", "document_per_line"]

CHUNK_CHARS = 20_000  # Longer paragraphs are split, which bounds memory and balances the workers' load.
MAX_WRAPPED_LINE_CHARS = 120
MAX_TOKEN_CHARS = 1000

INVALID_CHARACTER = re.compile("[\0\ud800-\udfff]")  # `surrogateescape` decodes invalid bytes as surrogates.
_BLOCK = re.compile(r"\S.*(?:\n[^\S\n]*\S.*)*")
_LINE = re.compile(r"\S.*")
_SENTENCE_END = re.compile(r"[.!?\u3002][\"')\u201d\u2019]* *\n")
_LONG_TOKEN = re.compile(rf"(?<![!-~])[!-~]{{{MAX_TOKEN_CHARS + 1},}}")  # ASCII only: Chinese has no spaces.
_TOKEN = re.compile(r"[!-~]+")
# Each matches up to the last boundary of one kind. In order of preference: paragraph, sentence, line, word.
_CHUNK_BOUNDARIES = tuple(
    re.compile(rf"(?s).*{boundary}")
    for boundary in (r"\n\s*\n", _SENTENCE_END.pattern, r"\n", r"[.!?]\s", r"\s", "\u3002")
)


class _Chunk(NamedTuple):
    offset: int
    text: str


def split_paragraphs(
    document_id: str, chunks: Iterable[str], layout: Layout, encoding: str, start_offset: int = 0
) -> Iterator[Document | Rejection]:
    """Yield a document's paragraphs, and a rejection for each undecodable paragraph and each over-long token.

    Args:
        document_id: The id of every paragraph and rejection.
        chunks: The document's text, in strings of any length.
        layout: The meaning of a single line break.
        encoding: The encoding that the text was decoded with, for messages.
        start_offset: The offset of `chunks` in the document, if they are only a part of it.
    """
    long_token_end = -1  # An over-long token that ends with its chunk may continue in the next.
    for offset, text in _align_chunks(chunks, start_offset):
        continuation = _TOKEN.match(text) if offset == long_token_end else None
        if continuation:
            long_token_end = offset + continuation.end()
            text = " " * continuation.end() + text[continuation.end() :]
        for token in _LONG_TOKEN.finditer(text):
            yield Rejection(document_id, offset + token.start(), f"a token of more than {MAX_TOKEN_CHARS:,} characters")
            long_token_end = offset + token.end()
            text = text[: token.start()] + "\n" * len(token[0]) + text[token.end() :]
        for paragraph in _find_paragraphs(text, layout):
            if invalid_character := INVALID_CHARACTER.search(paragraph[0]):
                reason = describe_encoding_error(encoding, invalid_character[0])
                yield Rejection(document_id, offset + paragraph.start(), reason)
            else:
                yield Document(document_id, paragraph[0], offset + paragraph.start())


def describe_encoding_error(encoding: str, invalid_character: str = "") -> str:
    """Return the rejection reason for text that is invalid in `encoding`, given its `INVALID_CHARACTER` if any."""
    if invalid_character == "\0":
        return "the text contains a NUL character; remove it"
    return f"not {encoding} text; set text.encoding to the file's encoding"


def _find_paragraphs(text: str, layout: Layout) -> Iterator[re.Match[str]]:
    for block in _BLOCK.finditer(text):
        if layout == "wrapped" or "\n" not in block[0] or (layout == "auto" and _is_wrapped(block[0])):
            yield block
        else:
            yield from _LINE.finditer(text, *block.span())


def _is_wrapped(block: str) -> bool:
    """Return whether all lines are short and at least a third of the line breaks are inside a sentence."""
    lines = block.split("\n")
    if max(map(len, lines)) > MAX_WRAPPED_LINE_CHARS:
        return False
    line_break_count = len(lines) - 1
    return 3 * len(_SENTENCE_END.findall(block)) <= 2 * line_break_count


def _align_chunks(chunks: Iterable[str], start_offset: int) -> Iterator[_Chunk]:
    """Regroup text into chunks of at most `CHUNK_CHARS` characters that end at one of `_CHUNK_BOUNDARIES`."""
    buffer = ""
    buffer_offset = start_offset
    for chunk in chunks:
        buffer += chunk
        start = 0
        while len(buffer) - start > CHUNK_CHARS:
            candidate = buffer[start : start + CHUNK_CHARS]
            matches = (boundary.match(candidate) for boundary in _CHUNK_BOUNDARIES)
            length = next((match.end() for match in matches if match), CHUNK_CHARS)
            yield _Chunk(buffer_offset + start, candidate[:length])
            start += length
        buffer = buffer[start:]
        buffer_offset += start
    yield _Chunk(buffer_offset, buffer)
