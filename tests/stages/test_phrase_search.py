"""The selection of `questions mine` equals a literal ranking of all sentences."""

import random
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from distsyn.data.corpus.phrases import PhraseMatcher
from distsyn.stages.questions.phrase_search import PhraseSearcher, SentenceSelector
from distsyn.storage.formats.shards import ShardDirectory, write_shard
from tests.support import WORDS, parse_with_rules, write_parsed_corpus

TARGETS = [("cat",), ("old", "dog"), ("tree",), ("sees", "the"), ("absent",)]
LEAK = ("small", "bird")


def contains_phrase(words, phrase):
    return f" {' '.join(phrase)} " in f" {' '.join(words)} "


def select_expected_sentences(shards, budget_bytes):
    """Return the (shard index, row) of each sentence of the ranks that fit, and of those of the next rank that do."""
    phrase_counts = Counter()
    sentences_by_rank = {}
    for shard_index, sentences in enumerate(shards):
        for row, words in enumerate(sentences):
            phrases = [phrase for phrase in TARGETS if contains_phrase(words, phrase)]
            if phrases and not contains_phrase(words, LEAK):
                rank = min(phrase_counts[phrase] for phrase in phrases)
                sentences_by_rank.setdefault(rank, []).append((shard_index, row, len(" ".join(words)) + 1))
                phrase_counts.update(phrases)
    selected = []
    full_shard_indices = set()
    for _, sentences in sorted(sentences_by_rank.items()):
        for shard_index, row, byte_count in sentences:
            if byte_count > budget_bytes:
                full_shard_indices.add(shard_index)
            if shard_index not in full_shard_indices:
                selected.append((shard_index, row))
                budget_bytes -= byte_count
        if full_shard_indices:
            break
    return sorted(selected)


@pytest.mark.parametrize("budget_bytes", [0, 30, 100, 333, 1000, 10**6])
def test_selection_equals_a_literal_ranking(tmp_path, budget_bytes):
    generator = random.Random(budget_bytes)
    shards = [
        [generator.choices(WORDS, k=generator.randint(1, 12)) for _ in range(sentence_count)]
        for sentence_count in (40, 0, 3, 60, 1, 50)
    ]
    write_parsed_corpus(tmp_path, *([parse_with_rules(" ".join(words)) for words in shard] for shard in shards))
    searcher = PhraseSearcher(PhraseMatcher(TARGETS), PhraseMatcher([LEAK]))
    selector = SentenceSelector(len(TARGETS), budget_bytes)
    for path in ShardDirectory(tmp_path).list_shard_paths():
        selector.add_shard(searcher.search_shard(path))
    selected = [(shard_index, row) for shard_index, rows in enumerate(selector.select_rows()) for row in rows]
    assert selected == select_expected_sentences(shards, budget_bytes)


def test_copied_sentences_keep_their_confidence_and_record_columns(tmp_path):
    optional_columns = {
        "confidence": pa.array([0.25, 0.5], pa.float32()),
        "record_id": pa.array(["a", "b"]),
        "metadata": pa.array([{"url": "x"}, {"url": "y"}]),
    }
    sentences = [parse_with_rules("a tree"), parse_with_rules("a cat")]
    write_shard(tmp_path / "input.parquet", sentences, optional_columns=optional_columns)
    searcher = PhraseSearcher(PhraseMatcher([("cat",), ("tree",)]), PhraseMatcher([]))
    counts = searcher.copy_sentences(tmp_path / "input.parquet", np.array([1]), tmp_path / "output.parquet")
    assert counts.tolist() == [1, 0]
    assert pq.read_table(tmp_path / "output.parquet") == pq.read_table(tmp_path / "input.parquet").slice(1)
