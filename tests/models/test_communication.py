"""The tree encoders and the communication model against their equations, node by node."""

import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from distsyn.data.batch import pack_trees
from distsyn.models.encoders import CommunicationConfig, GCNConfig, SentenceStateConfig, TreeLSTMConfig
from distsyn.models.layers import lstm, tree_lstm
from distsyn.models.pooling import AttentionPool
from tests.models import literal_equations
from tests.support import assert_same_values_and_gradients


@st.composite
def draw_forest(draw):
    """Draw one sentence's heads. It may have several roots."""
    word_order = draw(st.permutations(range(draw(st.integers(1, 7)))))
    heads = [0] * len(word_order)
    for attached_count, word in enumerate(word_order):
        heads[word] = draw(st.sampled_from([0, *(head + 1 for head in word_order[:attached_count] * 3)]))
    return heads


FORESTS = st.lists(draw_forest(), min_size=1, max_size=4)


def build_encoder_inputs(config, forests):
    torch.manual_seed(0)
    encoder = config.build(4, 3).eval()
    for weight in encoder.parameters():  # Weights that start at zero would hide a dropped term.
        torch.nn.init.normal_(weight, std=0.4)
    words = pack_trees(list(map(np.array, forests)), [np.ones(len(heads), int) for heads in forests])
    return encoder, torch.randn(len(words.heads), 4, requires_grad=True), words


def assert_tree_encoder_matches_equations(config_type, forests):
    encoder, vectors, words = build_encoder_inputs(config_type(hidden_size=3), forests)
    expected = [
        state
        for part, heads in zip(vectors.split(words.lengths), forests, strict=True)
        for state in literal_equations.run_tree_layers(encoder.layers, list(part), heads)
    ]
    inputs = [vectors, *encoder.parameters()]
    assert_same_values_and_gradients(encoder(vectors, words).words, torch.stack(expected), inputs, 1e-4)


def assert_communication_matches_equations(options, forests):
    encoder, vectors, words = build_encoder_inputs(CommunicationConfig(hidden_size=3, steps=2, **options), forests)
    expected = [
        literal_equations.run_communication(encoder, list(part), heads, round_count=2)
        for part, heads in zip(vectors.split(words.lengths), forests, strict=True)
    ]
    inputs = [vectors, *encoder.parameters()]
    assert_same_values_and_gradients(encoder(vectors, words).words, torch.cat(expected), inputs, 1e-4)


@pytest.mark.parametrize("config_type", [TreeLSTMConfig, GCNConfig])
@given(FORESTS)
def test_tree_encoders_match_equations_8_to_17(config_type, forests):
    assert_tree_encoder_matches_equations(config_type, forests)


@pytest.mark.parametrize(
    "heads",
    [[0], pytest.param(list(range(1500)), marks=pytest.mark.slow), [0] + [1] * 200],
    ids=["word", "chain", "star"],
)
def test_extreme_trees_match_the_recursive_definition(heads):
    recursion_limit = sys.getrecursionlimit()
    sys.setrecursionlimit(10_000)
    try:
        assert_tree_encoder_matches_equations(TreeLSTMConfig, [heads])
    finally:
        sys.setrecursionlimit(recursion_limit)


@pytest.mark.parametrize("heads", [[1], [0, 3, 2]])
def test_cyclic_heads_are_rejected(heads):
    encoder, vectors, words = build_encoder_inputs(TreeLSTMConfig(hidden_size=3), [heads])
    with pytest.raises(ValueError, match="cycle"):
        encoder(vectors, words)


def test_row_padding_in_bf16_changes_no_value_or_gradient(monkeypatch):
    encoder, vectors, words = build_encoder_inputs(TreeLSTMConfig(hidden_size=3), [[2, 0, 2, 3]] * 19)
    results = []
    for row_multiple in (16, 1):
        monkeypatch.setattr(tree_lstm, "ROW_MULTIPLE", row_multiple)
        with torch.autocast("cpu", torch.bfloat16):
            states = encoder(vectors, words).words.float()
        results.append([states, *torch.autograd.grad(states.sum(), [vectors, *encoder.layers.parameters()])])
    assert_close(*results, atol=0.02, rtol=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"tree": "gcn"}, {"gate": False}, {"activation_checkpointing": True}], ids=str)
@settings(max_examples=10)
@given(FORESTS)
def test_communication_matches_equations_18_to_28(options, forests):
    assert_communication_matches_equations(options, forests)


def test_communication_with_stepwise_lstms_matches_equations(monkeypatch):
    monkeypatch.setattr(lstm, "STEPWISE_WEIGHT_COUNT", 0)
    assert_communication_matches_equations({}, [[2, 0, 2, 2, 3], [0], [0, 0, 1]])


@pytest.mark.parametrize("options", [{"local": False}, {"steps": 0}], ids=str)
def test_rounds_without_local_communication_equal_no_rounds(options):
    encoder, vectors, words = build_encoder_inputs(CommunicationConfig(hidden_size=3, **options), [[2, 0, 2]])
    expected = literal_equations.run_communication(encoder, list(vectors), [2, 0, 2], round_count=3, local=False)
    assert_close(encoder(vectors, words).words, expected)


def test_first_messages_do_not_change_the_warmed_up_encoders():
    config = CommunicationConfig(hidden_size=3)
    _, vectors, words = build_encoder_inputs(config, [[2, 0, 2], [0]])
    encoder = config.build(4, 3).eval()
    independent_states = torch.cat([encoded.words for encoded in encoder.encode_independently(vectors, words)], dim=1)
    assert_close(encoder(vectors, words).words, independent_states)


def test_attention_pooling_matches_equations_30_to_32():
    torch.manual_seed(0)
    pool = AttentionPool(4, 3)
    states = torch.randn(6, 4, requires_grad=True)
    expected = torch.stack([pool.score(part)[:, 0].softmax(0) @ part for part in states.split([1, 3, 2])])
    assert_same_values_and_gradients(pool(states, [1, 3, 2]), expected, [states, *pool.parameters()])


def run_literal_sentence_state_lstm(model, vectors, step_count):
    zero = torch.zeros(3)
    states = [model.start(vector).tanh() for vector in vectors]
    cells = [zero] * len(vectors)
    sentence_state = sum(states) / len(states)
    sentence_cell = zero
    for _ in range(step_count):
        padded_states = [zero, *states, zero]
        padded_cells = [zero, *cells, zero]
        next_states = []
        next_cells = []
        for index, vector in enumerate(vectors):
            context_term = model.from_window(torch.cat(padded_states[index : index + 3]))
            gates = model.from_input(vector) + context_term + model.from_sentence(sentence_state)
            *source_gates, candidate, output_gate = gates.chunk(7)
            source_cells = torch.stack([*padded_cells[index : index + 3], sentence_cell, candidate.tanh()])
            next_cells.append((torch.stack(source_gates).sigmoid().softmax(0) * source_cells).sum(0))
            next_states.append(output_gate.sigmoid() * next_cells[-1].tanh())
        sentence_gates = model.sentence_gates(torch.cat([sentence_state, sum(states) / len(states)])).sigmoid()
        forget_gate, output_gate = sentence_gates.chunk(2)
        word_gates = [model.word_gate(torch.cat([sentence_state, state])).sigmoid() for state in states]
        sentence_cell = (torch.stack([forget_gate, *word_gates]).softmax(0) * torch.stack([sentence_cell, *cells])).sum(
            0
        )
        sentence_state = output_gate * sentence_cell.tanh()
        states = next_states
        cells = next_cells
    return sentence_state


def test_sentence_state_lstm_matches_its_equations():
    model, vectors, words = build_encoder_inputs(SentenceStateConfig(hidden_size=3, steps=2), [[0, 1, 1], [0]])
    expected = [run_literal_sentence_state_lstm(model, part, step_count=3) for part in vectors.split(words.lengths)]
    assert_same_values_and_gradients(model(vectors, words).sentences, torch.stack(expected), [vectors])
