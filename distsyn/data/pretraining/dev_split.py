"""Separates pretraining's dev text from its training text: the automatic holdout, and the removal of duplicates."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from distsyn.data.pretraining.overlap import Spans, TokenRegion, count_span_tokens, find_overlap, merge_spans
from distsyn.data.pretraining.sequences import TokenStream
from distsyn.data.pretraining.text_source import TextSource
from distsyn.data.sampling import permute_indices
from distsyn.errors import UserError
from distsyn.storage.fingerprints import INPUT_BLOCK_BYTES, compute_checksums
from distsyn.storage.formats.token_cache import TokenCache

MAX_HOLDOUT_FRACTION = 0.05
MIN_HOLDOUT_DOCUMENTS = 20  # Fewer would be an unrepresentative sample, so blocks are held out instead.
MAX_OVERLAP_FRACTION = 0.5  # If more of data.dev than this is in data.train, it was named by mistake.
MAX_INDEXED_DEV_TOKENS = 2**24  # Bounds memory. A larger data.dev takes several passes over the training text.
DEV_REMEDY = "Set data.dev to text that is not trained on, or leave it unset to hold out part of data.train."


class CorpusSplit(NamedTuple):
    """The parts of one training corpus that are not trained on."""

    holdout_spans: Spans  # Used as dev text. Empty if `data.dev` is set.
    duplicate_spans: Spans  # Equal to some dev text. They may include `holdout_spans`.

    def count_removed_duplicates(self) -> int:
        """Return how many tokens are neither training text nor dev text."""
        return count_span_tokens(merge_spans(*self)) - count_span_tokens(self.holdout_spans)

    def build_train_stream(self, tokens: np.ndarray) -> TokenStream:
        """Return the rest of `tokens`, the corpus's token array."""
        boundaries = np.concatenate([[0], merge_spans(*self).ravel(), [len(tokens)]])
        return TokenStream(tokens, boundaries.reshape(-1, 2))


def check_dev_files(train_sources: Sequence[TextSource], dev_source: TextSource, cache_directory: Path) -> None:
    """Raise `UserError` if most of `dev_source` is files that training also has. This needs no tokenization."""
    dev_sizes = {path: path.stat().st_size for path in dev_source.files}
    candidate_sizes = set(dev_sizes.values()) - {0}
    candidates = [path for source in train_sources for path in source.files if path.stat().st_size in candidate_sizes]
    if not candidates:
        return
    train_checksums = compute_checksums(candidates, cache_directory, INPUT_BLOCK_BYTES)
    dev_checksums = compute_checksums(dev_sizes, cache_directory, INPUT_BLOCK_BYTES)
    train_paths_by_checksum = dict(zip(train_checksums, candidates, strict=True))
    copies = {
        dev_path: train_paths_by_checksum[checksum]
        for dev_path, checksum in zip(dev_sizes, dev_checksums, strict=True)
        if checksum in train_paths_by_checksum
    }
    if sum(dev_sizes[dev_path] for dev_path in copies) > MAX_OVERLAP_FRACTION * dev_source.total_bytes:
        dev_path, train_path = next(iter(copies.items()))
        raise UserError(f"{dev_path} in data.dev has the same content as {train_path} in data.train. {DEV_REMEDY}")


def remove_dev_duplicates(
    train_caches: Sequence[TokenCache], dev_cache: TokenCache, dev_path: Path, separator_ids: np.ndarray
) -> list[CorpusSplit]:
    """Split off the training text that duplicates `data.dev`. Raise `UserError` if that is most of `data.dev`.

    Args:
        train_caches: The training corpora.
        dev_cache: The dev corpus.
        dev_path: The value of `data.dev`, for the message.
        separator_ids: The tokens between documents.
    """
    duplicate_spans = [merge_spans() for _ in train_caches]
    duplicated_count = 0
    for start in range(0, len(dev_cache.tokens), MAX_INDEXED_DEV_TOKENS):
        stop = min(start + MAX_INDEXED_DEV_TOKENS, len(dev_cache.tokens))
        overlap = find_overlap([TokenRegion(dev_cache, start, stop)], train_caches, separator_ids)
        duplicated_count += overlap.dev_token_count
        if duplicated_count > MAX_OVERLAP_FRACTION * stop:
            raise UserError(
                f"{duplicated_count / stop:.0%} of the text of data.dev ({dev_path}) is also in data.train. "
                f"{DEV_REMEDY}"
            )
        duplicate_spans = [merge_spans(*pair) for pair in zip(duplicate_spans, overlap.train_spans, strict=True)]
    return [CorpusSplit(merge_spans(), spans) for spans in duplicate_spans]


def remove_holdout_duplicates(
    caches: Sequence[TokenCache], holdouts: Sequence[Spans], separator_ids: np.ndarray
) -> list[CorpusSplit]:
    """Split off the training text, in any corpus, that duplicates held-out text.

    A corpus may be so repetitive that this would remove most of it. Its holdout is then halved until it does not.

    Args:
        caches: The training corpora.
        holdouts: The result of `select_holdout` for each corpus.
        separator_ids: The tokens between documents.
    """
    holdouts = list(holdouts)
    while True:
        dev_regions = [
            TokenRegion(cache, start, stop)
            for cache, spans in zip(caches, holdouts, strict=True)
            for start, stop in spans.tolist()
        ]
        overlap = find_overlap(dev_regions, caches, separator_ids)
        splits = [CorpusSplit(*pair) for pair in zip(holdouts, overlap.train_spans, strict=True)]
        repetitive_indices = [
            index
            for index, (cache, split) in enumerate(zip(caches, splits, strict=True))
            if split.count_removed_duplicates() > len(cache.tokens) / 2 and count_span_tokens(split.holdout_spans) > 1
        ]
        if not repetitive_indices:
            return splits
        for index in repetitive_indices:
            holdouts[index] = _halve_spans(holdouts[index])


def _halve_spans(spans: Spans) -> Spans:
    if len(spans) > 1:
        return spans[: len(spans) // 2]
    start, stop = spans[0]
    return np.array([[start, (start + stop) // 2]])


def select_holdout(cache: TokenCache, target_tokens: int) -> Spans:
    """Select about `target_tokens` of whole documents, or else of whole blocks, independently of the run's seed."""
    token_count = len(cache.tokens)
    target_tokens = max(1, min(target_tokens, int(MAX_HOLDOUT_FRACTION * token_count)))
    spans = None
    if target_tokens * len(cache.documents) >= MIN_HOLDOUT_DOCUMENTS * token_count:
        spans = _sample_segments(cache.documents, token_count, target_tokens, max_length=target_tokens)
    if spans is None:
        spans = _sample_segments(cache.blocks, token_count, target_tokens, max_length=token_count // 2)
    if spans is None:  # The corpus is a single block.
        spans = np.array([[token_count - target_tokens, token_count]])
    return spans


def _sample_segments(offsets: np.ndarray, token_count: int, target_tokens: int, max_length: int) -> Spans | None:
    """Sample the segments that start at `offsets`. Return None if they amount to under half of `target_tokens`."""
    segment_count = len(offsets)
    sample_size = min(segment_count, 4 * target_tokens * segment_count // token_count + MIN_HOLDOUT_DOCUMENTS)
    indices = permute_indices(np.arange(sample_size), segment_count, 0)
    stops = np.where(indices + 1 < segment_count, offsets[(indices + 1) % segment_count], token_count)
    spans = np.stack([offsets[indices], stops], axis=1)
    spans = spans[spans[:, 1] - spans[:, 0] <= max_length]
    lengths = spans[:, 1] - spans[:, 0]
    spans = spans[lengths.cumsum() - lengths < target_tokens]
    if count_span_tokens(spans) < target_tokens / 2:
        return None
    return np.sort(spans, axis=0)
