from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from distsyn.data.pretraining.dev_split import CorpusSplit, select_holdout
from distsyn.data.pretraining.overlap import merge_spans
from distsyn.data.pretraining.sequences import SequenceDataset, TokenStream


def build_cache(token_count, document_length, block_length):
    """Return the arrays of a token cache in which each token is its own offset."""
    return SimpleNamespace(
        tokens=np.arange(token_count),
        documents=np.arange(0, token_count, document_length),
        blocks=np.arange(0, token_count, block_length),
    )


def read_epoch(dataset, step=0):
    return [token for index in range(len(dataset)) for token in dataset.read_sequence(index, step).tolist()]


@given(st.integers(20, 3000), st.integers(1, 400), st.integers(1, 5), st.integers(1, 300), st.integers(1, 50))
def test_train_and_dev_partition_the_tokens(
    token_count, block_length, blocks_per_document, target_tokens, sequence_length
):
    cache = build_cache(token_count, block_length * blocks_per_document, block_length)
    holdout_spans = select_holdout(cache, target_tokens)
    train_stream = CorpusSplit(holdout_spans, merge_spans()).build_train_stream(cache.tokens)

    train_tokens = read_epoch(SequenceDataset([train_stream], sequence_length))
    dev_tokens = read_epoch(SequenceDataset([TokenStream(cache.tokens, holdout_spans)], sequence_length))

    assert sorted(train_tokens + dev_tokens) == list(range(token_count))
    assert 0 < len(dev_tokens) < len(train_tokens) + block_length


@pytest.mark.parametrize(("document_length", "expected_unit_length"), [(30, 30), (50_000, 10)])
def test_holdout_is_whole_documents_or_else_whole_blocks(document_length, expected_unit_length):
    cache = build_cache(100_000, document_length, block_length=10)
    dev_tokens = read_epoch(SequenceDataset([TokenStream(cache.tokens, select_holdout(cache, 3000))], 64))
    assert set(Counter(token // expected_unit_length for token in dev_tokens).values()) == {expected_unit_length}
    assert len(dev_tokens) == 3000
    assert len({token // 10_000 for token in dev_tokens}) == 10


def test_with_overlap_every_inner_token_is_a_target_once():
    dataset = SequenceDataset([TokenStream(np.arange(23))], 5, overlap=2)
    targets = [token for index in range(len(dataset)) for token in dataset.read_sequence(index)[1:-1]]
    assert targets == list(range(1, 22))


def test_corpora_mix_by_weight_and_later_epochs_cover_the_rest():
    streams = [TokenStream(np.arange(90)), TokenStream(-np.arange(1, 11))]
    dataset = SequenceDataset(streams, 1, weights=[3, 7], batch_size=50)
    epochs = [read_epoch(dataset, step) for step in (0, 2, 4)]
    assert [sum(token >= 0 for token in epoch) for epoch in epochs] == [30] * 3
    expected_counts = dict.fromkeys(range(90), 1) | dict.fromkeys(range(-10, 0), 21)
    assert Counter(token for epoch in epochs for token in epoch) == expected_counts
