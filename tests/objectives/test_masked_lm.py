import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from distsyn.data.pretraining.masking import HEAD_OUTSIDE_SEQUENCE, Masker, find_subtree_roots
from distsyn.data.pretraining.subwords import SubwordEncoder
from distsyn.models.heads.biaffine import IGNORE_INDEX
from distsyn.models.huggingface.loading import load_tokenizer
from distsyn.objectives import BertConfig
from distsyn.objectives.base import PretrainingDataset
from distsyn.sentence import Sentence
from tests.support import parse_with_rules
from tests.synthetic import build_sequence_dataset


def build_model(model_directory, **options):
    torch.manual_seed(0)
    return BertConfig(init=str(model_directory), **options).build_model(model_directory)


def build_dataset(model, token_ids, sequence_length, training=True):
    return PretrainingDataset(model, build_sequence_dataset(token_ids, sequence_length), training)


def build_parsed_sentence(words, heads):
    sentence = Sentence.from_words(words)
    sentence.heads = heads
    sentence.relations = ["dep"] * len(words)
    sentence.upos = ["X"] * len(words)
    return sentence


@pytest.fixture(scope="module")
def bert_directory(tiny_transformer):
    return tiny_transformer("bert")


@pytest.mark.parametrize("model_type", ["bert", "roberta", "distilbert", "albert", "electra", "deberta-v2"])
def test_loss_on_masked_tokens_equals_the_stock_loss(tiny_transformer, model_type):
    model_directory = tiny_transformer(model_type)
    model = build_model(model_directory).eval()
    stock_model = transformers.AutoModelForMaskedLM.from_pretrained(model_directory)
    batch = build_dataset(model, np.arange(10, 45), 10).build_batch(range(4))
    assert batch.lengths == [12, 12, 12, 7]

    all_labels = torch.full_like(batch.token_ids, -100).index_copy(0, batch.masked_indices, batch.labels)
    expected = 0
    for token_ids, labels in zip(batch.token_ids.split(batch.lengths), all_labels.split(batch.lengths), strict=True):
        expected += stock_model(input_ids=token_ids[None], labels=labels[None]).loss * (labels >= 0).sum()
    loss = model(batch)
    assert_close(loss, expected)
    (loss + expected).backward()
    actual_gradients = [parameter.grad for parameter in model.parameters()]
    assert_close(actual_gradients, [parameter.grad for parameter in stock_model.parameters()], atol=1e-3, rtol=1e-3)


def test_activation_checkpointing_changes_no_gradient(bert_directory):
    gradients = []
    for checkpointing in (False, True):
        model = build_model(bert_directory, activation_checkpointing=checkpointing).train()
        model.transformer.drops_rows_early = False  # Both then draw the same dropout masks.
        model(build_dataset(model, np.arange(10, 45), 10).build_batch(range(4))).backward()
        gradients.append([parameter.grad for parameter in model.parameters()])
    assert model.transformer.network.is_activation_checkpointing
    assert_close(*gradients)


@pytest.mark.parametrize(("unit", "rate"), [("piece", 0.15), ("word", 0.3)])
def test_masking_follows_berts_proportions_and_skips_special_tokens(bert_directory, unit, rate):
    token_ids = np.random.default_rng(0).integers(3, 100, 100_000)
    model = build_model(bert_directory, mask_unit=unit, mask_rate=rate)
    batch = build_dataset(model, token_ids, 100).build_batch(range(1000))
    input_ids = batch.token_ids[batch.masked_indices]
    assert batch.targets / (token_ids > 4).sum() == pytest.approx(rate, abs=0.005)
    assert (input_ids == model.tokenizer.mask_token_id).float().mean() == pytest.approx(0.8, abs=0.01)
    assert (input_ids == batch.labels).float().mean() == pytest.approx(0.1, abs=0.01)
    assert batch.labels.min() > 4


def test_a_sequences_mask_depends_on_the_seed_but_not_on_its_batch(bert_directory):
    dataset = build_dataset(build_model(bert_directory, mask_rate=0.5), np.arange(10, 90), 20)
    expected = dataset.build_batch([2], (1, 5)).token_ids
    assert torch.equal(dataset.build_batch([0, 2], (1, 5)).token_ids[22:], expected)
    assert not torch.equal(dataset.build_batch([2], (1, 6)).token_ids, expected)


def test_dev_masks_do_not_depend_on_the_training_masks(bert_directory):
    models = build_model(bert_directory, mask_unit="piece"), build_model(bert_directory, mask_rate=0.4)
    batches = [build_dataset(model, np.arange(10, 90), 20, training=False).build_batch(range(4)) for model in models]
    assert torch.equal(batches[0].token_ids, batches[1].token_ids)


@pytest.mark.parametrize("model_type", ["bert", "roberta"])
def test_whole_word_masking_covers_every_token_of_a_word(tiny_transformer, model_type):
    tokenizer = load_tokenizer(tiny_transformer(model_type))
    sentence = parse_with_rules("dogcat sees a birdtreehouse near the oldsmall today")
    (tokens,) = SubwordEncoder(tokenizer, with_trees=True)([sentence])
    word_ids = (tokens["tag"] > 0).cumsum()
    word_ids += np.array(tokenizer.convert_ids_to_tokens(tokens["id"].tolist())) == "\u0120"  # A bare space.
    assert len(tokens) > word_ids[-1] + 3
    masked_word_ids = set()
    for seed in range(40):
        _, masked_positions = Masker(tokenizer, "word", 0.3)(tokens, np.random.default_rng(seed))
        assert masked_positions.tolist() == np.flatnonzero(np.isin(word_ids, word_ids[masked_positions])).tolist()
        masked_word_ids |= set(word_ids[masked_positions])
    assert masked_word_ids == set(word_ids)


@given(st.integers(1, 30), st.integers(1, 6), st.randoms(use_true_random=False))
def test_subtree_roots_match_their_definition(word_count, max_words, generator):
    order = generator.sample(range(word_count), word_count)
    heads = np.zeros(word_count, int)
    for index, word in enumerate(order):
        heads[word] = generator.choice([*order[:index], *order[:index], word, HEAD_OUTSIDE_SEQUENCE])

    def list_ancestors(word):
        return [word] + ([] if heads[word] in (word, HEAD_OUTSIDE_SEQUENCE) else list_ancestors(heads[word]))

    ancestor_lists = [list_ancestors(word) for word in range(word_count)]
    subtree_sizes = [sum(word in ancestors for ancestors in ancestor_lists) for word in range(word_count)]
    expected = [
        [word, *(ancestor for ancestor in ancestors if subtree_sizes[ancestor] <= max_words)][-1]
        for word, ancestors in enumerate(ancestor_lists)
    ]
    assert find_subtree_roots(heads, max_words).tolist() == expected


def test_tree_loss_covers_each_arc_inside_a_sequence(bert_directory):
    model = build_model(bert_directory, mask_unit="subtree", tree_weight=2).eval()
    sentence = build_parsed_sentence(["the", "dogcat", "sees", "a", "bird"], [2, 3, 0, 5, 3])
    (tokens,) = SubwordEncoder(model.tokenizer, with_trees=True)([sentence])
    split_index = np.flatnonzero(tokens["tag"])[3]
    batch = model.build_batch([tokens[:split_index], tokens[split_index:], tokens[2:3]], [(0,)] * 3, training=True)
    assert batch.words.lengths == [3, 2, 1]
    assert batch.words.trees.heads.tolist() == [2, 3, 0, 2, IGNORE_INDEX, IGNORE_INDEX]
    logits, tree_scores = model.compute_scores(batch)
    masked_loss = torch.nn.functional.cross_entropy(logits, batch.labels, reduction="sum")
    assert_close(model(batch), masked_loss + 2 * 0.15 * tree_scores.compute_loss(batch.words.trees))


def test_subtree_masks_keep_the_rate_and_form_longer_spans(bert_directory):
    tokenizer = load_tokenizer(bert_directory)
    sentence = build_parsed_sentence(["the", "old", "cat", "sees", "a", "small", "dog"], [3, 3, 4, 0, 7, 7, 4])
    tokens = np.concatenate(SubwordEncoder(tokenizer, with_trees=True)([sentence] * 1000))
    maskable_count = np.isin(tokens["id"], tokenizer.all_special_ids, invert=True).sum()
    adjacent_counts = {}
    for unit in ("word", "subtree"):
        masker = Masker(tokenizer, unit, 0.2)
        sequences = np.array_split(tokens, 60)
        masks = [masker(sequence, np.random.default_rng(seed))[1] for seed, sequence in enumerate(sequences)]
        assert sum(map(len, masks)) / maskable_count == pytest.approx(0.2, abs=0.01)
        adjacent_counts[unit] = sum((np.diff(positions) == 1).sum() for positions in masks)
    assert adjacent_counts["subtree"] > 1.5 * adjacent_counts["word"]
