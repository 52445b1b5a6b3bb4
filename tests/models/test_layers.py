"""Each PyTorch-operator layer against its equation, written as a loop."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from distsyn.data.batch import pack_trees
from distsyn.models.encoders import DSEConfig
from distsyn.models.heads.esim import ESIM
from distsyn.models.layers import lstm, lstm_routes
from distsyn.models.layers.attention import PackedLayout, attend_by_length, attend_padded
from distsyn.models.layers.dropout import apply_dropout
from tests.models import literal_equations
from tests.support import assert_same_values_and_gradients

LENGTHS = st.lists(st.integers(1, 7), min_size=1, max_size=6)


# The overheads give from one block for each length to a single block.
@pytest.mark.parametrize(
    ("route", "call_overhead"), [("blockwise", 0), ("blockwise", 3), ("blockwise", 100), ("stepwise", 0), ("packed", 0)]
)
@settings(max_examples=15)
@given(LENGTHS)
def test_each_bilstm_route_matches_equation_6(route, call_overhead, lengths):
    torch.manual_seed(0)
    layer = lstm.RaggedBiLSTM(3, 4)
    rows = torch.randn(sum(lengths), 3, requires_grad=True)
    expected = torch.cat([literal_equations.run_bilstm(list(part), layer.lstm) for part in rows.split(lengths)])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lstm_routes, "TRAINING_CALL_OVERHEAD", call_overhead)
        if route == "stepwise":
            patch.setattr(lstm, "STEPWISE_WEIGHT_COUNT", 0)
        if route == "packed":
            patch.setattr(lstm_routes, "run_blockwise", lstm_routes.run_packed)
        assert_same_values_and_gradients(layer(rows, lengths), expected, [rows, *layer.parameters()])


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@given(LENGTHS)
def test_projected_lstm_matches_equations(lengths):
    torch.manual_seed(0)
    layer = lstm.RaggedLSTM(3, 5, projection_size=2)
    rows = torch.randn(sum(lengths), 3, requires_grad=True)
    expected = torch.cat([literal_equations.run_lstm(part, layer.lstm.all_weights[0]) for part in rows.split(lengths)])
    schedule = lstm_routes.build_step_schedule(*lstm.index_packed_rows(lengths), direction_count=1)
    zero_state = (torch.zeros(1, len(lengths), 2), torch.zeros(1, len(lengths), 5))
    assert_close(lstm_routes.run_packed(layer.lstm, rows, schedule, zero_state), expected)
    assert_same_values_and_gradients(layer(rows, lengths), expected, [rows, *layer.parameters()])


@pytest.mark.parametrize("options", [{"bidirectional": True}, {"projection_size": 2}], ids=str)
def test_lstm_reports_six_flops_per_weight_and_row(options):
    layer = lstm.RaggedLSTM(3, 5, **options)
    layer(torch.randn(7, 3), [3, 4])
    assert layer.training_flops == 6 * 7 * sum(weight.numel() for weight in layer.parameters() if weight.ndim == 2)


@pytest.mark.parametrize(("attend", "rate"), [(attend_padded, 0), (attend_by_length, 0), (attend_by_length, 1e-9)])
@given(LENGTHS)
def test_attention_stays_within_each_sequence(attend, rate, lengths):
    torch.manual_seed(0)
    inputs = [torch.randn(sum(lengths), 2, 4, requires_grad=True) for _ in range(3)]
    expected = [
        torch.einsum("hij,jhe->ihe", (0.3 * torch.einsum("ihe,jhe->hij", query, key)).softmax(-1), value)
        for query, key, value in zip(*(rows.split(lengths) for rows in inputs), strict=True)
    ]
    actual = attend(*inputs, PackedLayout(lengths, torch.device("cpu")), 0.3, rate)
    assert_same_values_and_gradients(actual, torch.cat(expected), inputs)


@pytest.mark.parametrize("variant", ["concat", "gate", "word+head", "word"])
@settings(max_examples=15)
@given(LENGTHS)
def test_dse_matches_equations_3_to_6(variant, lengths):
    torch.manual_seed(0)
    options = {"triple" if "word" in variant else "fusion": variant}
    dse = DSEConfig(**options, relation_size=2, hidden_size=3).build(4, num_relations=5).eval()
    root = torch.nn.init.normal_(torch.empty(1, 4) if dse.root is None else dse.root)  # Zero would hide a dropped term.
    vectors = torch.randn(sum(lengths), 4, requires_grad=True)
    heads = [torch.randint(length + 1, (length,)).numpy() for length in lengths]
    relations = [torch.randint(1, 5, (length,)).numpy() for length in lengths]

    def fuse_triple(word_vector, relation_id, head_vector):
        if variant == "word":
            return word_vector
        if variant == "word+head":
            return torch.cat([word_vector, head_vector])
        relation_vector = dse.relations.weight[relation_id]
        if variant == "concat":
            return torch.cat([word_vector, relation_vector, head_vector])
        return word_vector + head_vector / (1 + torch.exp(-dse.gate(relation_vector)))

    expected = []
    for word_vectors, sentence_heads, relation_ids in zip(vectors.split(lengths), heads, relations, strict=True):
        head_vectors = [word_vectors[head - 1] if head else root[0] for head in sentence_heads]
        triples = [fuse_triple(*triple) for triple in zip(word_vectors, relation_ids, head_vectors, strict=True)]
        states = literal_equations.run_bilstm(triples, dse.lstm.lstm)
        expected.append(torch.cat([states[-1, :3], states[0, 3:]]))

    actual = dse(vectors, pack_trees(heads, relations)).sentences
    assert_same_values_and_gradients(actual, torch.stack(expected), [vectors, *dse.parameters()])


def test_esim_aligns_each_sentence_with_its_pair_only():
    torch.manual_seed(0)
    esim = ESIM(4, 3, label_count=2)
    lengths = [3, 1, 2, 5]
    states = torch.randn(sum(lengths), 4, requires_grad=True)
    sentences = states.split(lengths)
    pooled = []
    for index, sentence in enumerate(sentences):
        other_sentence = sentences[index ^ 1]
        aligned = (sentence @ other_sentence.T).softmax(1) @ other_sentence
        enhanced = esim.project(torch.cat([sentence, aligned, sentence - aligned, sentence * aligned], dim=1)).relu()
        composed = esim.compose.lstm(enhanced)[0]
        pooled += [composed.mean(0), composed.amax(0)]
    expected = esim.classify(torch.cat(pooled).view(2, -1))
    assert_same_values_and_gradients(esim(states, lengths), expected, [states, *esim.parameters()])


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_dropout_has_its_rate_in_every_column_and_preserves_the_mean(rate):
    torch.manual_seed(0)
    output = apply_dropout(torch.ones(100_001, 4), rate)
    assert_close((output == 0).float().mean(0), torch.full((4,), rate), atol=0.006, rtol=0)
    assert output.unique().tolist() == pytest.approx([0, 1 / (1 - rate)])
