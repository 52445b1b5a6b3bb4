"""The plans, manifests and data order of a run on 26 GB and 64 nodes, without its text."""

from types import SimpleNamespace

import numpy as np
import pytest

from distsyn.commands import inspect
from distsyn.data.corpus.documents import TextConfig
from distsyn.data.pretraining.sequences import SequenceDataset, TokenStream
from distsyn.data.pretraining.text_source import TextSource
from distsyn.data.sampling import count_steps_per_epoch, sample_batch_indices
from distsyn.stages.parse import ParseConfig
from distsyn.storage.formats.shards import ShardDirectory, write_shard
from tests.support import parse_with_rules

CORPUS_BYTES = 26 * 10**9
TOKEN_COUNT = 6_500_000_000
WORLD_SIZE = 64 * 8


@pytest.mark.slow
def test_shards_outnumber_the_cores_and_their_manifest_stays_small(tmp_path):
    shard_count = CORPUS_BYTES // ParseConfig().get_shard_chars(SimpleNamespace(total_bytes=CORPUS_BYTES))
    assert shard_count == 13_000
    shards = ShardDirectory(tmp_path)
    write_shard(shards.get_shard_path(0), [parse_with_rules("cats purr")])
    for index in range(1, shard_count):
        shards.get_shard_path(index).hardlink_to(shards.get_shard_path(0))
    assert shards.write_final_manifest(shard_count, {"identity": {}})["words"] == 2 * shard_count
    assert shards.is_complete()
    assert shards.manifest_path.stat().st_size < 2_000_000
    assert inspect.inspect_directory(tmp_path)["shards"] == len(TextSource(tmp_path, TextConfig()).files) == shard_count
    assert inspect.find_sentence(tmp_path, shard_count).words == ["cats", "purr"]


def test_sequences_past_four_billion_tokens_are_distinct_and_reach_the_end(tmp_path):
    tokens = np.memmap(tmp_path / "sparse", np.uint8, "w+", shape=TOKEN_COUNT)
    tokens[-1] = 7
    sequences = SequenceDataset([TokenStream(tokens)], 126)
    assert sequences.read_sequence(len(sequences) - 1)[-1] == 7
    batch_size = 16 * WORLD_SIZE
    step_count = count_steps_per_epoch(len(sequences), batch_size)
    steps = [*range(20), *range(step_count - 21, step_count)]
    indices = np.concatenate([sample_batch_indices(step, len(sequences), batch_size, 0) for step in steps])
    assert len(np.unique(indices)) == len(indices) == 40 * batch_size + len(sequences) % batch_size
    assert np.bincount(indices * 10 // len(sequences), minlength=10).min() > 0.09 * len(indices)
    assert indices.max() < len(sequences)
