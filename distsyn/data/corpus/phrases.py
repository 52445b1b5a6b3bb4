"""Matches many phrases against a whole shard at once with a rolling hash, ignoring case and punctuation."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

type Phrase = tuple[str, ...]

_ALPHANUMERIC_PATTERN = r"[\pL\pN]"
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class PhraseMatches(NamedTuple):
    """Parallel arrays with one element per distinct (sentence, phrase) match, sorted by sentence."""

    sentence_indices: np.ndarray
    phrase_indices: np.ndarray


class _FlatWords(NamedTuple):
    words: pa.Array
    sentence_indices: np.ndarray


class _HashTable(NamedTuple):
    hashes: pa.Array
    phrase_indices: np.ndarray


def normalize_phrase(words: Sequence[str]) -> Phrase:
    """Return `words` in lower case, without those that have no letter or digit."""
    return normalize_phrases(pa.array([words], pa.list_(pa.string())))[0]


def normalize_phrases(word_lists: pa.Array) -> list[Phrase]:
    """Normalize an array of word lists in one call, because Arrow compiles the pattern in each."""
    flat_words = _flatten_words(word_lists)
    words = flat_words.words.to_pylist()
    offsets = flat_words.sentence_indices.searchsorted(np.arange(len(word_lists) + 1)).tolist()
    return [tuple(words[start:stop]) for start, stop in pairwise(offsets)]


class PhraseMatcher:
    """Finds phrases within sentences.

    Args:
        phrases: Phrases as `normalize_phrase` returns them.

    Attributes:
        phrases: The distinct phrases, sorted. Matches refer to them by index.
    """

    def __init__(self, phrases: Iterable[Phrase]) -> None:
        self.phrases = sorted(set(phrases) - {()})
        vocabulary = sorted({word for phrase in self.phrases for word in phrase})
        self._vocabulary = pa.array(vocabulary, pa.string())
        word_ids = {word: word_id for word_id, word in enumerate(vocabulary, 1)}  # 0 is any other word.

        indices_by_length: dict[int, dict[int, int]] = {}
        for phrase_index, phrase in enumerate(self.phrases):
            phrase_hash = 0
            for word in phrase:
                phrase_hash = (phrase_hash * int(_HASH_MULTIPLIER) + word_ids[word]) % 2**64
            indices_by_length.setdefault(len(phrase), {})[phrase_hash] = phrase_index
        self._tables_by_length = {
            length: _HashTable(pa.array(indices, pa.uint64()), np.fromiter(indices.values(), np.int64))
            for length, indices in indices_by_length.items()
        }

    def find_matches(self, sentences: pa.Array) -> PhraseMatches:
        """Find every phrase in `sentences`, an array of word lists."""
        words, sentence_indices = _flatten_words(sentences)  # [W], [W]
        word_ids = (pc.index_in(words, self._vocabulary).fill_null(-1).to_numpy() + 1).astype(np.uint64)  # [W]
        hashes = np.zeros(len(word_ids) + 1, np.uint64)
        match_keys = [np.zeros(0, np.int64)]  # sentence index * phrase count + phrase index
        max_length = min(max(self._tables_by_length, default=0), len(word_ids))
        for length in range(1, max_length + 1):
            hashes = hashes[:-1] * _HASH_MULTIPLIER + word_ids[length - 1 :]  # [W - length + 1], one per n-gram
            table = self._tables_by_length.get(length)
            if table is None:
                continue
            table_indices = pc.index_in(pa.array(hashes), table.hashes).fill_null(-1).to_numpy()
            start_sentences = sentence_indices[: len(hashes)]
            end_sentences = sentence_indices[length - 1 :]
            is_match = (table_indices >= 0) & (start_sentences == end_sentences)
            phrase_indices = table.phrase_indices[table_indices[is_match]]
            match_keys.append(start_sentences[is_match] * len(self.phrases) + phrase_indices)
        return PhraseMatches(*np.divmod(np.unique(np.concatenate(match_keys)), max(len(self.phrases), 1)))


def _flatten_words(sentences: pa.Array) -> _FlatWords:
    """Concatenate the lower-cased words that have a letter or digit."""
    words = pc.list_flatten(sentences)
    sentence_indices = pc.list_parent_indices(sentences)
    is_word = pc.match_substring_regex(words, _ALPHANUMERIC_PATTERN)
    return _FlatWords(pc.utf8_lower(words.filter(is_word)), sentence_indices.filter(is_word).to_numpy())
