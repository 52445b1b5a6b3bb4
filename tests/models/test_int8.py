"""The int8 layers, compared with torch's fp32 layers."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from distsyn.models.layers.int8_linear import ZERO_POINT, Int8Linear, Int8Matrix, supports_int8
from distsyn.models.layers.int8_lstm import Int8EmbeddingLSTM, Int8LSTM
from distsyn.models.layers.lstm import index_packed_rows

pytestmark = pytest.mark.skipif(not supports_int8(torch.device("cpu")), reason="the CPU has no AVX2")

sequence_lengths = st.lists(st.integers(1, 9), min_size=1, max_size=5)


@torch.no_grad()
def run_each_sequence(lstm, rows, lengths, initial_state=None):
    return torch.cat([lstm(sequence[:, None], initial_state)[0][:, 0] for sequence in rows.split(lengths)])


@pytest.mark.parametrize("column_count", [1, 6, 161])
def test_largest_activations_do_not_saturate(column_count):
    """Without VNNI, oneDNN sums adjacent products in int16."""
    generator = torch.Generator().manual_seed(0)
    ones = torch.ones(1, column_count)
    matrix = Int8Matrix(torch.cat([ones, -ones, torch.randn(200, column_count, generator=generator) ** 3]))
    unit_levels = (ZERO_POINT + torch.eye(column_count)).to(torch.uint8)
    weight_levels = (matrix.multiply_levels(unit_levels) / matrix.scales).round()  # [columns, output features]
    levels = (255 * torch.cat([ones, torch.randint(0, 2, (30, column_count), generator=generator)])).to(torch.uint8)
    actual = (matrix.multiply_levels(levels) / matrix.scales).round()
    assert torch.equal(actual, (levels.float() - ZERO_POINT) @ weight_levels)


@pytest.mark.parametrize("has_bias", [True, False])
def test_linear_layer_is_accurate_for_rows_of_any_magnitude(has_bias):
    torch.manual_seed(0)
    layer = nn.Linear(51, 20, bias=has_bias).requires_grad_(False)
    magnitudes = torch.tensor([0, 1e-3, 1, 1e4])[:, None, None]
    inputs = magnitudes * torch.randn(4, 3, 51)
    errors = Int8Linear(layer.weight, layer.bias)(inputs) - layer(inputs)
    assert (errors.abs() <= 0.03 * magnitudes).all()


@settings(max_examples=20)
@given(sequence_lengths, st.booleans(), st.booleans())
def test_lstm_matches_torch(lengths, bidirectional, has_initial_state):
    torch.manual_seed(0)
    lstm = nn.LSTM(11, 7, bidirectional=bidirectional)
    rows = torch.randn(sum(lengths), 11)
    initial_state = tuple(2 * torch.randn(2, 1 + bidirectional, 1, 7)) if has_initial_state else None
    actual = Int8LSTM(lstm).run_sequences(rows, *index_packed_rows(lengths), initial_state)
    torch.testing.assert_close(actual, run_each_sequence(lstm, rows, lengths, initial_state), atol=0.02, rtol=0)


@settings(max_examples=10)
@given(sequence_lengths)
def test_embedding_lstm_matches_torch(lengths):
    torch.manual_seed(0)
    embedding = nn.Embedding(9, 5)
    lstm = nn.LSTM(5, 16)
    ids = torch.randint(9, (sum(lengths),))
    actual = Int8EmbeddingLSTM(embedding, lstm)(ids, lengths)
    torch.testing.assert_close(actual, run_each_sequence(lstm, embedding(ids), lengths), atol=0.005, rtol=0)


@settings(max_examples=20)
@given(sequence_lengths)
def test_lstm_output_is_identical_in_any_batch(lengths):
    torch.manual_seed(0)
    layer = Int8LSTM(nn.LSTM(24, 32, bidirectional=True))
    sequences = [4**index * torch.randn(length, 24) for index, length in enumerate(lengths)]
    expected = torch.cat([layer(sequence, [len(sequence)]) for sequence in sequences])
    assert torch.equal(layer(torch.cat(sequences), lengths), expected)
