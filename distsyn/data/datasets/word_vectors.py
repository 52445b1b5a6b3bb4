"""Reads word vectors in the text formats of GloVe, word2vec and fastText."""

import re
import unicodedata
from collections import Counter
from collections.abc import Container, Iterator
from itertools import chain, islice
from pathlib import Path

import numpy as np

from distsyn.data.io.formats import require_text_format
from distsyn.data.io.sources import Source, read_sources
from distsyn.errors import UserError

_DIMENSION_SAMPLE_LINES = 20
_HEADER = re.compile(r"[ \t]*(\d{1,12})[ \t]+(\d{1,9})\s*")  # The word count and the dimension.
_NUMBER = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?")
_FIRST_TOKEN = re.compile(r"[ \t]*([^ \t\n]*)")  # Other white space, such as U+00A0, can be a word.


def read_vectors(path: Path, vocabulary: Container[str]) -> dict[str, np.ndarray]:
    """Read the vectors of the words in `vocabulary`. If a word has several vectors, the first is used.

    Args:
        path: One file, which may be compressed or the only member of an archive.
        vocabulary: The words to keep, in Unicode normal form NFC. The file's words are normalized to match.

    Returns:
        A float32 vector of shape [dimension] for each word that the file has.
    """
    vectors: dict[str, np.ndarray] = {}
    for source_index, source in enumerate(read_sources(path)):
        if source_index > 0:
            raise UserError(f"{path} contains several files. Extract it, and pass the one to use.")
        for word, vector in _read_source(source, vocabulary):
            vectors.setdefault(word, vector)
    if not vectors:
        raise UserError(f"{path} has a vector for none of the task's words. Each line must be a word and its numbers.")
    return vectors


def _read_source(source: Source, vocabulary: Container[str]) -> Iterator[tuple[str, np.ndarray]]:
    require_text_format(source, "GloVe's or word2vec's text format")
    with source.open_lines() as lines:
        numbered_lines = ((line_number, line) for line_number, line in enumerate(lines, 1) if line.strip())
        first_lines = list(islice(numbered_lines, _DIMENSION_SAMPLE_LINES))
        if not first_lines:
            return
        header = _HEADER.fullmatch(first_lines[0][1])
        if header:
            del first_lines[0]
        dimension = int(header[2]) if header else _infer_dimension([line for _, line in first_lines])
        if dimension == 0:
            raise UserError(
                f"{source.name}: expected a word and its numbers on each line, separated by spaces or tabs, "
                "with a decimal point."
            )
        for line_number, line in chain(first_lines, numbered_lines):
            first_token = _FIRST_TOKEN.match(line)
            if first_token and unicodedata.normalize("NFC", first_token[1]) in vocabulary:
                word, vector = _parse_row(f"{source.name}:{line_number}", line, dimension)
                if word in vocabulary:
                    yield word, vector


def _infer_dimension(lines: list[str]) -> int:
    """Return the commonest count of trailing numbers. A single row is unreliable, as its word may contain spaces."""
    counts = Counter[int]()
    for line in lines:
        cells = _split_cells(line)[1:]
        counts[
            next((index for index, cell in enumerate(reversed(cells)) if not _NUMBER.fullmatch(cell)), len(cells))
        ] += 1
    return counts.most_common(1)[0][0]


def _split_cells(line: str) -> list[str]:
    return [cell for cell in line.rstrip().replace("\t", " ").split(" ") if cell]


def _parse_row(location: str, line: str, dimension: int) -> tuple[str, np.ndarray]:
    cells = _split_cells(line)
    word_cells = cells[:-dimension]  # Some of GloVe's words contain spaces.
    try:
        vector = np.asarray_chkfinite(np.array(cells[-dimension:], dtype=np.float32))
    except ValueError:
        vector = None
    has_extra_number = len(word_cells) > 1 and "." in word_cells[-1] and _NUMBER.fullmatch(word_cells[-1])
    if vector is None or not word_cells or has_extra_number:
        raise UserError(f"{location}: expected a word and {dimension} numbers, but the line is {line.strip()[:80]!r}.")
    return unicodedata.normalize("NFC", " ".join(word_cells)), vector
