"""Finds the training text that duplicates dev text, by polynomial hashes of token n-grams and short documents.

Tokens are compared, so a duplicate is found in any file format, and in shards as well as raw text.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import NamedTuple

import numpy as np

from distsyn.console import track_progress
from distsyn.storage.formats.token_cache import TokenCache

type Spans = np.ndarray  # [N, 2] start and stop offsets in a token array.

NGRAM_LENGTH = 32  # Longer than most sentences, so that common phrases do not count as duplicates.
CHUNK_TOKENS = 2**18
_LOOKAHEAD_TOKENS = 2 * NGRAM_LENGTH  # An n-gram with a separator after each token.
_MULTIPLIER = 0x9E3779B97F4A7C15  # Odd, and therefore invertible modulo 2**64.
_FILTER_SLOTS_PER_HASH = 16


class TokenRegion(NamedTuple):
    """A contiguous part of a token cache."""

    cache: TokenCache
    start: int
    stop: int


class Overlap(NamedTuple):
    """The text that dev and training data have in common."""

    train_spans: list[Spans]  # For each training cache.
    dev_token_count: int  # How many dev tokens are duplicated.


class _HashedSpans(NamedTuple):
    hashes: np.ndarray  # [N]
    starts: np.ndarray  # [N]
    stops: np.ndarray  # [N]


def count_span_tokens(spans: Spans) -> int:
    """Return the total length of disjoint `spans`."""
    return int(np.diff(spans).sum())


def merge_spans(*span_arrays: Spans) -> Spans:
    """Return the union of all spans, as disjoint spans in ascending order."""
    spans = np.concatenate([np.zeros((0, 2), np.int64), *span_arrays])
    if not len(spans):
        return spans
    starts, stops = spans[spans[:, 0].argsort(kind="stable")].T
    stops = np.maximum.accumulate(stops)
    has_gap_after = starts[1:] > stops[:-1]
    return np.stack([starts[np.append(True, has_gap_after)], stops[np.append(has_gap_after, True)]], axis=1)


def find_overlap(
    dev_regions: Sequence[TokenRegion], train_caches: Sequence[TokenCache], separator_ids: np.ndarray
) -> Overlap:
    """Find every run of `NGRAM_LENGTH` tokens, and every shorter whole document, that both sides have.

    This reads the training caches once. Memory grows with the dev text and the overlap.

    Args:
        dev_regions: The dev text.
        train_caches: The training corpora.
        separator_ids: The tokens between documents. They are skipped, since formats divide documents differently.
    """
    dev_chunks = [_hash_chunk(chunk, separator_ids) for region in dev_regions for chunk in _split_region(region)]
    dev_hashes = np.unique(np.concatenate([chunk.hashes for chunk in dev_chunks]))
    is_in_train = np.zeros(len(dev_hashes), bool)
    # A bitmap of the hashes' top bits rejects most training n-grams without a binary search.
    filter_bits = (_FILTER_SLOTS_PER_HASH * (len(dev_hashes) + 1)).bit_length()
    hash_filter = np.zeros(2**filter_bits, bool)
    hash_filter[dev_hashes >> (64 - filter_bits)] = True

    def match_chunk(chunk: TokenRegion) -> Spans:
        hashes, starts, stops = _hash_chunk(chunk, separator_ids)
        candidates = np.flatnonzero(hash_filter[(hashes >> (64 - filter_bits)).view(np.int64)])
        dev_indices = dev_hashes.searchsorted(hashes[candidates]).clip(max=len(dev_hashes) - 1)
        is_match = dev_hashes[dev_indices] == hashes[candidates]
        is_in_train[dev_indices[is_match]] = True
        matches = candidates[is_match]
        return merge_spans(np.stack([starts[matches], stops[matches]], axis=1))

    train_spans = []
    for train_cache in train_caches:
        chunks = list(_split_region(TokenRegion(train_cache, 0, len(train_cache.tokens))))
        chunk_spans = []
        with ThreadPoolExecutor() as executor, track_progress("Finding duplicates of dev text", len(chunks)) as update:
            for spans in executor.map(match_chunk, chunks):
                chunk_spans.append(spans)
                update(len(chunk_spans))
        train_spans.append(merge_spans(*chunk_spans))

    dev_spans = []
    for hashes, starts, stops in dev_chunks:
        is_duplicated = is_in_train[dev_hashes.searchsorted(hashes)]
        dev_spans.append(np.stack([starts[is_duplicated], stops[is_duplicated]], axis=1))
    return Overlap(train_spans, count_span_tokens(merge_spans(*dev_spans)))


def _split_region(region: TokenRegion) -> Iterator[TokenRegion]:
    """Yield chunks that overlap enough for every n-gram to lie within one of them."""
    for start in range(region.start, region.stop, CHUNK_TOKENS):
        yield TokenRegion(region.cache, start, min(start + CHUNK_TOKENS + _LOOKAHEAD_TOKENS, region.stop))


@cache
def _compute_powers(base: int) -> np.ndarray:
    """Return `base` to the powers 1, 2, ... modulo 2**64, one for each token of a chunk."""
    return np.full(CHUNK_TOKENS + _LOOKAHEAD_TOKENS, base, np.uint64).cumprod()


def _hash_chunk(chunk: TokenRegion, separator_ids: np.ndarray) -> _HashedSpans:
    """Hash every n-gram in `chunk`, and every whole document in it that is shorter than an n-gram."""
    token_ids = np.asarray(chunk.cache.tokens)["id"][chunk.start : chunk.stop]
    is_text = ~np.isin(token_ids, separator_ids)
    offsets = chunk.start + np.flatnonzero(is_text)
    # The hash of text tokens i to j is (prefix_sums[j] - prefix_sums[i]) * inverse_powers[i].
    terms = (token_ids[is_text] + np.uint64(1)) * _compute_powers(_MULTIPLIER)[: len(offsets)]
    prefix_sums = np.append(np.uint64(0), terms.cumsum())
    inverse_powers = _compute_powers(pow(_MULTIPLIER, -1, 2**64))

    ngram_count = max(len(offsets) - NGRAM_LENGTH + 1, 0)
    ngram_hashes = (prefix_sums[NGRAM_LENGTH:] - prefix_sums[:ngram_count]) * inverse_powers[:ngram_count]

    documents = np.asarray(chunk.cache.documents)
    boundaries = documents[documents.searchsorted(chunk.start) : documents.searchsorted(chunk.stop, "right")]
    if chunk.stop == len(chunk.cache.tokens):
        boundaries = np.append(boundaries, [chunk.stop])
    text_boundaries = offsets.searchsorted(boundaries)
    document_lengths = np.diff(text_boundaries)
    short_indices = np.flatnonzero((document_lengths > 0) & (document_lengths < NGRAM_LENGTH))
    text_starts = text_boundaries[short_indices]
    text_stops = text_boundaries[short_indices + 1]
    document_hashes = (prefix_sums[text_stops] - prefix_sums[text_starts]) * inverse_powers[text_starts]

    return _HashedSpans(
        hashes=np.concatenate([ngram_hashes, document_hashes]),
        starts=np.concatenate([offsets[:ngram_count], boundaries[short_indices]]),
        stops=np.concatenate([offsets[NGRAM_LENGTH - 1 :] + 1, boundaries[short_indices + 1]]),
    )
