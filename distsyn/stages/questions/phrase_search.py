"""The search of `questions mine`: workers match phrases in shards, and the driver ranks the matches.

A sentence's rank is the number of earlier sentences that have its rarest phrase. Taking the lowest ranks therefore
gives each phrase an equal number of sentences, as far as the corpus allows.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distsyn.data.corpus.phrases import PhraseMatcher
from distsyn.storage.formats.shards import convert_to_sentences, read_table, write_shard

_UNRANKED = np.iinfo(np.int64).max


class ShardMatches(NamedTuple):
    """The first three arrays have one element for each (sentence, phrase) match in one shard."""

    rows: np.ndarray
    phrase_indices: np.ndarray
    ranks_in_shard: np.ndarray  # How many earlier sentences of the shard have the phrase.
    byte_counts: np.ndarray  # For each sentence of the shard, its size as text.


class PhraseSearcher(NamedTuple):
    """The worker of `questions mine`."""

    targets: PhraseMatcher  # The options that the model confused.
    leaks: PhraseMatcher  # Text of the dev and test questions.

    def search_shard(self, path: Path) -> ShardMatches:
        """Match `targets` in the sentences of the shard `path` that contain none of `leaks`."""
        sentences = read_table(path, ["words"])["words"].combine_chunks()
        rows, phrase_indices = self.targets.find_matches(sentences)
        leaking_rows, _ = self.leaks.find_matches(sentences)
        allowed_matches = np.flatnonzero(~np.isin(rows, leaking_rows))
        allowed_matches = allowed_matches[phrase_indices[allowed_matches].argsort(kind="stable")]
        phrase_indices = phrase_indices[allowed_matches]
        ranks_in_shard = np.arange(len(phrase_indices)) - phrase_indices.searchsorted(phrase_indices)
        text_lengths = pc.binary_length(pc.binary_join(sentences, pa.scalar(" "))).to_numpy()
        return ShardMatches(rows[allowed_matches], phrase_indices, ranks_in_shard, text_lengths + 1)

    def copy_sentences(self, path: Path, rows: np.ndarray, output_path: Path) -> np.ndarray:
        """Write `rows` of the shard `path` as a new shard, and return how many of them have each of `targets`."""
        table = read_table(path).take(rows)
        record_table = read_table(path, ["record_id", "metadata"])  # A shard may have neither.
        record_columns = {name: record_table[name].take(rows) for name in record_table.column_names}
        optional_columns = {"confidence": table["confidence"], **record_columns}
        write_shard(output_path, convert_to_sentences(table), optional_columns=optional_columns)
        _, phrase_indices = self.targets.find_matches(table["words"].combine_chunks())
        return np.bincount(phrase_indices, minlength=len(self.targets.phrases))


class _Candidates(NamedTuple):
    """Parallel arrays for the sentences of one shard that may be selected."""

    rows: np.ndarray
    ranks: np.ndarray
    byte_counts: np.ndarray


class SentenceSelector:
    """Selects the lowest-ranked sentences that fit `budget_bytes`, in memory that is proportional to that budget."""

    def __init__(self, phrase_count: int, budget_bytes: int) -> None:
        self._budget_bytes = budget_bytes
        self._earlier_counts = np.zeros(phrase_count, np.int64)  # Each phrase's sentences in the shards so far.
        self._candidates: list[_Candidates] = []
        self._cutoff_rank = _UNRANKED - 1  # The lowest rank whose sentences do not all fit. It only decreases.
        self._bytes_since_pruning = 0

    def add_shard(self, matches: ShardMatches) -> None:
        """Rank the sentences of the next shard."""
        ranks = np.full(len(matches.byte_counts), _UNRANKED)
        np.minimum.at(ranks, matches.rows, self._earlier_counts[matches.phrase_indices] + matches.ranks_in_shard)
        self._earlier_counts += np.bincount(matches.phrase_indices, minlength=len(self._earlier_counts))
        rows = np.flatnonzero(ranks <= self._cutoff_rank)
        self._candidates.append(_Candidates(rows, ranks[rows], matches.byte_counts[rows]))
        self._bytes_since_pruning += int(matches.byte_counts[rows].sum())
        if self._bytes_since_pruning > self._budget_bytes:
            self._prune_candidates()

    def select_rows(self) -> list[np.ndarray]:
        """Return the selected rows of each shard that was added, in ascending order."""
        self._prune_candidates()
        used_bytes = sum(int(shard.byte_counts[shard.ranks < self._cutoff_rank].sum()) for shard in self._candidates)
        remaining_bytes = self._budget_bytes - used_bytes
        selected_rows = []
        for rows, ranks, byte_counts in self._candidates:
            is_selected = ranks < self._cutoff_rank
            cutoff_indices = np.flatnonzero(~is_selected)
            cutoff_indices = cutoff_indices[byte_counts[cutoff_indices].cumsum() <= remaining_bytes]
            remaining_bytes -= int(byte_counts[cutoff_indices].sum())
            is_selected[cutoff_indices] = True
            selected_rows.append(rows[is_selected])
        return selected_rows

    def _prune_candidates(self) -> None:
        self._bytes_since_pruning = 0
        if not self._candidates:
            return
        _, ranks, byte_counts = map(np.concatenate, zip(*self._candidates, strict=True))
        cumulative_bytes = np.bincount(ranks, byte_counts).cumsum()  # By rank.
        if byte_counts.sum() > self._budget_bytes:
            self._cutoff_rank = int(cumulative_bytes.searchsorted(self._budget_bytes, "right"))
            self._candidates = [
                _Candidates(*(array[shard.ranks <= self._cutoff_rank] for array in shard)) for shard in self._candidates
            ]
