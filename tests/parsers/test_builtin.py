"""The English parser that is included in the package, mostly through the Python API."""

import gzip
import io
import shutil
import sys
from unicodedata import normalize

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save

import distsyn
from distsyn.data.datasets.conllu import find_tree_error, format_conllu
from distsyn.inference.parser_evaluation import read_gold_sentences
from distsyn.models.layers.int8_linear import supports_int8
from distsyn.models.layers.int8_lstm import Int8LSTM
from distsyn.parsers import BuiltinConfig
from distsyn.sentence import Document, Passage
from distsyn.storage.formats.model_directory import ENGLISH_PARSER_DIRECTORY
from tests.support import compute_arc_agreement, generate_paragraphs, run_subprocess


@pytest.fixture(scope="module")
def builtin_parser():
    return BuiltinConfig().build("cpu")


def test_raw_text_is_parsed_into_triples():
    first, second = distsyn.parse(["Dr. Jones doesn\u2019t like the dog's bed. It is old."])[0]
    assert first.words == ["Dr.", "Jones", "does", "n\u2019t", "like", "the", "dog", "'s", "bed", "."]
    assert {("Jones", "nsubj", "like"), ("dog", "nmod:poss", "bed")} <= set(first.triples())
    assert second.spans == [(38, 40), (41, 43), (44, 47), (47, 48)]
    assert second.upos == ["PRON", "AUX", "ADJ", "PUNCT"]


@pytest.mark.parametrize(
    ("text", "expected_words"),
    [
        ("I can't", "I ca n't"),
        ("we're", "we 're"),
        ("cannot", "can not"),
        *(
            (word, word)
            for word in ["knot", "a@b.org", "http://a.org/b?c=1", "3,000.50", "CYP3A4", "cafe\u0301", "U.S."]
        ),
    ],
)
def test_tokenization_follows_ud_english(text, expected_words):
    (sentence,) = distsyn.parse([f"They say {text} today."])[0]
    assert sentence.words[2:-2] == expected_words.split()


@pytest.mark.slow
@settings(max_examples=200)
@given(st.lists(st.text() | st.text("ab1 .'s-@:/=\n\u2019\u2026\u0301\u0338\u0344\x1c\u0130\u00a0"), max_size=4))
def test_any_text_gives_trees_whose_words_cover_it(builtin_parser, texts):
    offset = 7
    sentences = builtin_parser.parse_documents([Document(str(index), text, offset) for index, text in enumerate(texts)])
    for index, text in enumerate(texts):
        document_sentences = [sentence for sentence in sentences if sentence.doc_id == str(index)]
        reconstructed_texts = [sentence.reconstruct_text()[0] for sentence in document_sentences]
        assert "".join("".join(reconstructed_texts).split()) == "".join(text.split())
        for sentence, reconstructed_text in zip(document_sentences, reconstructed_texts, strict=True):
            assert reconstructed_text.split() == text[sentence.starts[0] - offset : sentence.ends[-1] - offset].split()
            assert sentence.heads.count(0) == sentence.relations.count("root") == 1
            assert not find_tree_error(sentence.heads)


@pytest.mark.parametrize("kind", ["builtin", pytest.param("stanza", marks=pytest.mark.slow)])
def test_canonically_equivalent_texts_give_the_same_trees_with_their_own_offsets(kind, request):
    options = {"model": request.getfixturevalue("stanza_models")} if kind == "stanza" else {}
    text = f"The café's owner, José, wasn't in 서울. Write to rené@café.fr if x ≠ 3 or the {'é' * 30}s agree."
    parses = []
    for form in ("NFC", "NFD"):
        input_text = normalize(form, text)
        (sentences,) = distsyn.parse([input_text], kind=kind, **options)
        for sentence in sentences:
            assert [input_text[start:end] for start, end in sentence.spans] == sentence.words
        words = [normalize("NFC", word) for sentence in sentences for word in sentence.words]
        parses.append((words, [(sentence.heads, sentence.relations, sentence.upos) for sentence in sentences]))
    assert parses[0] == parses[1]


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "fastest"])
@pytest.mark.usefixtures("without_bf16")
def test_trees_do_not_depend_on_the_batch(precision):
    texts = generate_paragraphs(40)
    batched = [sentence for sentences in distsyn.parse(texts, precision=precision) for sentence in sentences]
    unbatched = [sentence for text in texts for sentence in distsyn.parse([text], precision=precision)[0]]
    assert compute_arc_agreement(batched, unbatched) == 1


@pytest.mark.parametrize("precision", ["fastest", "auto", "fp32", "bf16"])
@pytest.mark.usefixtures("without_bf16")
def test_only_the_fastest_precision_is_int8(precision):
    """Models of release 0.1.0 store `auto`, and must get the same trees as before."""
    model = BuiltinConfig(precision=precision).build("cpu").model
    uses_int8 = any(isinstance(module, Int8LSTM) for module in model.modules())
    assert uses_int8 == (precision == "fastest" and supports_int8(torch.device("cpu")))


def test_scrambled_words_get_a_lower_confidence():
    words = ["The", "old", "dog", "sleeps", "in", "the", "garden", "of", "my", "house", "."]
    (fluent,), (scrambled,) = distsyn.parse([words, sorted(words)])
    assert 0 < scrambled.confidence < 0.9 < fluent.confidence <= 1


@pytest.mark.slow
@pytest.mark.usefixtures("without_bf16")
def test_int8_gives_nearly_all_arcs_of_fp32(read_ewt_paragraphs):
    paragraphs = read_ewt_paragraphs("dev")[::3]
    actual = BuiltinConfig(precision="fastest").build("cpu").parse_documents(paragraphs)
    expected = BuiltinConfig(precision="fp32").build("cpu").parse_documents(paragraphs)
    assert compute_arc_agreement(actual, expected) >= 0.995


@pytest.mark.slow
def test_least_confident_tenth_has_twice_its_share_of_arc_errors(builtin_parser, real_data):
    gold_sentences = read_gold_sentences(real_data / "data/ud-ewt/en_ewt-ud-test.conllu.gz")
    sentences = [sentence.copy_without_tree() for sentence in gold_sentences]
    builtin_parser.annotate(sentences)
    sentence_pairs = zip(sentences, gold_sentences, strict=True)
    error_counts = np.array([np.not_equal(sentence.heads, gold.heads).sum() for sentence, gold in sentence_pairs])
    word_counts = np.array([len(sentence) for sentence in sentences])
    indices = np.argsort([sentence.confidence for sentence in sentences])[: len(sentences) // 10]
    word_fraction = word_counts[indices].sum() / word_counts.sum()
    assert error_counts[indices].sum() / error_counts.sum() >= 2 * max(word_fraction, 0.1)


@pytest.mark.gpu
def test_gpu_trees_match_cpu_trees():
    texts = [" ".join(generate_paragraphs(200))]
    (gpu_sentences,) = distsyn.parse(texts, device="cuda", precision="fp32")
    (cpu_sentences,) = distsyn.parse(texts, device="cpu", precision="fp32")
    assert compute_arc_agreement(gpu_sentences, cpu_sentences) >= 0.995


@pytest.mark.parametrize("kind", ["builtin", pytest.param("stanza", marks=pytest.mark.slow)])
def test_pretokenized_words_are_unchanged(kind, request):
    options = {"model": request.getfixturevalue("stanza_models")} if kind == "stanza" else {}
    words = ["John's", "dog", "can't", "stay", ".", "New York", "is", "far", "."]
    (sentence,), empty_result = distsyn.parse([words, []], kind=kind, **options)
    assert [word for word, _, _ in sentence.triples()] == words
    assert sentence.heads.count(0) == 1
    assert empty_result == []


def test_atomic_spans_stay_single_words(builtin_parser):
    (sentence,) = builtin_parser.parse_passages([Passage("John's dog can't stay. No.", atoms=((0, 6), (11, 16)))], True)
    assert sentence.words[:3] == ["John's", "dog", "can't"]
    assert sentence.heads.count(0) == 1


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [("One text.", {}, "list of texts"), ([None], {}, "0.* must be"), (["A."], {"maxwords": 9}, "'max_words'")],
)
def test_invalid_arguments_are_explained(texts, options, message):
    with pytest.raises(distsyn.UserError, match=message):
        distsyn.parse(texts, **options)


@pytest.mark.parametrize(
    ("filename", "content"),
    [
        ("segmenter.safetensors", None),
        ("segmenter.safetensors", b"version 1\noid sha256:00\n"),
        ("segmenter.safetensors", save({"token": np.zeros(3), "sentence": np.zeros(3)})),
        ("multiwords.json", None),
        ("multiwords.json", b'{"clitics": ['),
        ("multiwords.json", b'{"clitics": 3}'),
        ("model.safetensors", None),
        ("model.safetensors", b""),
        ("distsyn.json", b"[]"),
        ("distsyn.json", b'{"format": "model", "format_version": 1, "task": 3}'),
        ("distsyn.json", b'{"format": "model", "format_version": 1, "task": {"kind": "dependency"}}'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damaged_model_file_is_named(tmp_path, filename, content):
    directory = shutil.copytree(ENGLISH_PARSER_DIRECTORY, tmp_path / "parser")
    (directory / filename).unlink()
    if content is not None:
        (directory / filename).write_bytes(content)
    with pytest.raises(distsyn.UserError, match=filename):
        distsyn.parse(["It rains."], model=directory)


@pytest.mark.slow
def test_parser_is_small_and_leaves_the_process_unchanged():
    assert sum(path.stat().st_size for path in ENGLISH_PARSER_DIRECTORY.rglob("*")) <= 16_500_000
    script = """
import os, sys, torch, distsyn
environment = dict(os.environ)
distsyn.parse(["The dog sleeps."])
assert os.environ == environment
print(*sys.modules)
"""
    imported_modules = set(run_subprocess(sys.executable, "-c", script).split())
    assert not imported_modules & {"ray", "deepspeed", "stanza", "transformers", "sklearn", "py3langid"}


@pytest.mark.slow
def test_las_on_ewt_from_raw_text(builtin_parser, real_data, read_ewt_paragraphs):
    from udtools import udeval

    sentences = builtin_parser.parse_documents(read_ewt_paragraphs("test"))
    predicted_conllu = "".join(format_conllu(sentence, index, False) for index, sentence in enumerate(sentences, 1))
    predicted = udeval.load_conllu(io.StringIO(predicted_conllu), "", {})
    with gzip.open(real_data / "data/ud-ewt/en_ewt-ud-test.conllu.gz", "rt", encoding="utf-8") as file:
        gold = udeval.load_conllu(file, "", {})
    assert udeval.evaluate(gold, predicted)["LAS"].f1 >= 0.82
