"""The biLM: its layers, its objective, and its use as an embedder."""

import json
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

from distsyn.distributed.context import DistributedContext
from distsyn.errors import UserError
from distsyn.models.bilm import BEGIN_BYTE, BOUNDARY, END_BYTE, PAD_BYTE, BiLMShape, CharacterCNN, encode_characters
from distsyn.models.embedders import BiLMEmbedderConfig
from distsyn.models.heads import softmax
from distsyn.objectives.base import PretrainingDataset, evaluate_language_model
from distsyn.objectives.bilm import UNKNOWN, UNKNOWN_ID, BidirectionalLM, BiLMConfig
from distsyn.sentence import Sentence
from tests.support import TINY_BILM, WORDS, assert_same_values_and_gradients, parse_with_rules, run_cli
from tests.synthetic import build_sequence_dataset

SHAPE = BiLMShape(character_size=3, filters=(2, 3, 4), highways=1, hidden_size=6, width=4, dropout=0)
VOCAB_SIZE = 12


@pytest.fixture
def model(monkeypatch):
    monkeypatch.setattr(softmax, "CUTOFFS", (4, 8))
    torch.manual_seed(0)
    words = [BOUNDARY, UNKNOWN, *WORDS]
    return BidirectionalLM(BiLMConfig(shape=SHAPE, vocab_size=VOCAB_SIZE), words, [1] * len(words)).eval()


def test_character_cnn_matches_a_convolution_of_each_word():
    torch.manual_seed(0)
    cnn = CharacterCNN(SHAPE)
    words = ["house", "", "é", "a", "x" * 100]
    batch = encode_characters(words, np.arange(5), [5], SHAPE)
    for word, vector in zip(words, cnn(batch)[batch.word_indices], strict=True):
        pooled = []
        for kernel_size, layer in enumerate(cnn.filters, 1):
            byte_ids = torch.tensor([BEGIN_BYTE, *word.encode()[:48], END_BYTE, *[PAD_BYTE] * (kernel_size - 1)])
            weight = layer.weight.view(-1, kernel_size, 3).mT
            pooled.append(nn.functional.conv1d(cnn.characters(byte_ids).T, weight, layer.bias).amax(1))
        features = torch.cat(pooled).relu()
        transformed, gate_logits = cnn.highways[0](features).chunk(2)
        gate = (gate_logits - 1).sigmoid()
        assert_close(vector, cnn.project(gate * transformed.relu() + (1 - gate) * features))


def test_adaptive_softmax_sums_to_one(model):
    state = torch.randn(1, 4)
    log_probabilities = [-model.softmax(state, np.array([word_id])).item() for word_id in range(VOCAB_SIZE)]
    assert len(model.softmax.tails) == 2
    assert sum(map(math.exp, log_probabilities)) == pytest.approx(1)
    batched = model.softmax.compute_log_probabilities(state.expand(VOCAB_SIZE, -1), torch.arange(VOCAB_SIZE))
    assert batched.tolist() == pytest.approx(log_probabilities, rel=1e-5)


@given(st.integers(0, 9), st.integers(1, 9))
def test_blockwise_cross_entropy_matches_torch(row_count, class_count):
    torch.manual_seed(0)
    logits = (9 * torch.randn(row_count, class_count)).requires_grad_()
    labels = torch.randint(class_count, [row_count])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(softmax, "CPU_BLOCK_SIZE", 16)
        loss = softmax.sum_cross_entropy(logits, labels)
    assert_same_values_and_gradients(loss, nn.functional.cross_entropy(logits, labels, reduction="sum"), [logits])


def test_no_direction_sees_its_target_and_no_state_crosses_sequences(model):
    def compute_contexts(word_ids, sequence_indices):
        dataset = PretrainingDataset(model, build_sequence_dataset(word_ids, 6, overlap=2))
        return model.compute_contexts(dataset.build_batch(sequence_indices))

    word_ids = np.arange(2, 10)
    forward_contexts, backward_contexts = compute_contexts(word_ids, [0])
    target_positions = range(1, 7)
    for changed_position in target_positions:
        changed_contexts = compute_contexts(np.where(np.arange(8) == changed_position, 15, word_ids), [0])
        forward_differs = (changed_contexts[0] - forward_contexts).abs().amax(1) > 1e-5
        backward_differs = (changed_contexts[1] - backward_contexts).abs().amax(1) > 1e-5
        assert forward_differs.tolist() == [position > changed_position for position in target_positions]
        assert backward_differs.tolist() == [position < changed_position for position in target_positions]
    batched_contexts = compute_contexts(np.arange(2, 16), [1, 0])
    assert_close([contexts[6:] for contexts in batched_contexts], [forward_contexts, backward_contexts])


def test_perplexity_is_equation_1_in_each_direction(model):
    word_ids = np.random.default_rng(0).integers(0, 18, 14)
    sequences = build_sequence_dataset(word_ids, 5, overlap=2)
    metrics = evaluate_language_model(model, sequences, torch.float32, DistributedContext(torch.device("cpu")))

    def compute_loss(direction, context_ids, target_id):
        context_words = [model.words[word_id] for word_id in context_ids]
        batch = encode_characters(context_words, np.arange(len(context_ids)), [len(context_ids)], SHAPE)
        state = model.bilm(batch)[-1][direction][[-1 if direction == 0 else 0]]
        return model.softmax(model.norm(state), np.array([target_id if target_id < VOCAB_SIZE else UNKNOWN_ID])).item()

    forward_losses = []
    backward_losses = []
    for position in range(1, 13):
        sequence_start = (position - 1) // 5 * 5
        forward_losses.append(compute_loss(0, word_ids[sequence_start:position], word_ids[position]))
        backward_losses.append(compute_loss(1, word_ids[position + 1 : sequence_start + 7], word_ids[position]))
    assert metrics["forward_perplexity"] == pytest.approx(math.exp(np.mean(forward_losses)), rel=1e-5)
    assert metrics["backward_perplexity"] == pytest.approx(math.exp(np.mean(backward_losses)), rel=1e-5)
    assert metrics["loss"] == pytest.approx(np.mean(forward_losses + backward_losses), rel=1e-5)


def test_saved_model_loads_with_the_same_weights(model, tmp_path):
    model.save_model(tmp_path)
    assert_close(BidirectionalLM.from_directory(tmp_path).state_dict(), model.state_dict())


@pytest.mark.parametrize("filename", ["bilm.json", "words.json", "model.safetensors"])
@pytest.mark.parametrize(
    "content",
    [None, "", '{"wor', "[]", "{}", '{"words": [1, 2]}', '{"words": ["", "<unknown word>", "a"]}', '{"width": 5}'],
)
def test_damaged_model_file_is_named_in_the_error(model, tmp_path, filename, content):
    model.save_model(tmp_path)
    if content is None:
        (tmp_path / filename).unlink()
    else:
        (tmp_path / filename).write_text(content)
    with pytest.raises(UserError, match=filename):
        BidirectionalLM.from_directory(tmp_path)


@pytest.fixture(scope="module")
def bilm_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("bilm")
    text_path = directory / "text.txt"
    # The paragraphs must differ, because training excludes duplicates of the dev text.
    paragraph_words = np.random.default_rng(0).choice(WORDS, (240, 4))
    paragraphs = [" ".join(f"The {word} sees a {word} today." for word in words) for words in paragraph_words]
    text_path.write_text("\n\n".join(paragraphs))
    command = ["pretrain", "pretrain/bilm_tiny", f"data.train={text_path}", *TINY_BILM]
    assert run_cli(*command, "train.max_steps=60", "train.lr=0.03", "--out", directory / "run") == 0
    return directory / "run"


@pytest.mark.slow
def test_bilm_beats_the_unigram_model(bilm_run):
    metrics = json.loads((bilm_run / "results.json").read_text())["dev"]
    assert max(metrics["forward_perplexity"], metrics["backward_perplexity"]) < metrics["unigram_perplexity"] / 2


@pytest.mark.slow
def test_embedder_is_frozen_under_a_learned_mix(tmp_path, bilm_run, finetune, relations):
    command = [argument for argument in finetune if not argument.startswith("embedder.")]
    assert run_cli(*command, f"embedder={{kind: bilm, model: {bilm_run}}}", "--out", tmp_path) == 0
    pretrained_weights = load_file(bilm_run / "model/model.safetensors")
    finetuned_weights = load_file(tmp_path / "model/model.safetensors")
    for name, weight in pretrained_weights.items():
        assert "bilm." not in name or torch.equal(weight, finetuned_weights[f"embedder.{name}"])
    assert finetuned_weights["embedder.mix"].abs().min() > 0
    assert run_cli("evaluate", tmp_path, relations["test"]) == 0


@pytest.mark.slow
def test_embedding_ignores_other_sentences_and_unicode_composition(bilm_run):
    embedder = BiLMEmbedderConfig(model=bilm_run).build_embedder(None).train()

    def embed_sentences(*sentences):
        return embedder(embedder.collate_features(embedder.prepare_features(sentences))[0], None)

    batched_vectors = embed_sentences(parse_with_rules("a \u200b \U0001f600 dog"), parse_with_rules("the old cat sees"))
    assert len(batched_vectors) == 8
    assert_close(batched_vectors[4:], embed_sentences(parse_with_rules("the old cat sees")), atol=1e-5, rtol=1e-4)
    assert_close(embed_sentences(Sentence(["\u00e9"], [0], [1])), embed_sentences(Sentence(["e\u0301"], [0], [2])))
