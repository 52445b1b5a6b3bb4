"""Encodes a chunk of a corpus as the arrays of a token cache."""

from pathlib import Path
from typing import Protocol

import numpy as np

from distsyn.data.corpus.counts import get_position
from distsyn.data.pretraining.text_source import TextChunk, Texts
from distsyn.storage.formats.token_cache import OFFSET_DTYPE, TokenArrays, write_part

BLOCK_CHARS = 5000  # A block is the paragraphs or sentences that start in one character range of this length.


class TextEncoder(Protocol):
    """An objective's tokenizer."""

    separator: np.ndarray  # The tokens between two documents, possibly none. Its dtype is that of all tokens.

    def __call__(self, texts: Texts) -> list[np.ndarray]:
        """Return each text's token records, which have an `id` and any other fields that the objective needs."""


def build_token_dtype(vocab_size: int, *extra_fields: tuple[str, str]) -> np.dtype:
    """Return the dtype of a token record, with the smallest `id` type that fits `vocab_size`."""
    return np.dtype([("id", "<u2" if vocab_size <= 2**16 else "<u4"), *extra_fields])


def encode_chunk(encoder: TextEncoder, chunk: TextChunk, part_path: Path) -> None:
    """Tokenize `chunk`, with a separator before each document but the corpus's first, and write it to `part_path`."""
    texts, previous_doc_id = chunk.load_texts()
    token_arrays = []
    document_offsets = []
    block_offsets = []
    token_count = 0
    previous_block = None
    for (doc_id, character_offset), tokens in zip(map(get_position, texts), encoder(texts), strict=True):
        if doc_id != previous_doc_id:
            if previous_doc_id is not None:
                token_arrays.append(encoder.separator)
                token_count += len(encoder.separator)
            document_offsets.append(token_count)
        block = (doc_id, character_offset // BLOCK_CHARS)
        if block != previous_block:
            block_offsets.append(token_count)
        token_arrays.append(tokens)
        token_count += len(tokens)
        previous_doc_id = doc_id
        previous_block = block
    # For many small structured arrays, joining bytes is faster than np.concatenate.
    all_tokens = np.frombuffer(b"".join(array.tobytes() for array in token_arrays), encoder.separator.dtype)
    arrays = TokenArrays(all_tokens, np.array(document_offsets, OFFSET_DTYPE), np.array(block_offsets, OFFSET_DTYPE))
    write_part(part_path, arrays)
