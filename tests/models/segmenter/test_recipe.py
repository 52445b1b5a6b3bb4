"""The scripts that train and score the included English segmenter."""

import tarfile
from itertools import pairwise

import pytest

from distsyn.models.segmenter.model import Segmenter
from distsyn.models.segmenter.training import build_paragraph, train_on_treebank
from distsyn.sentence import Document, Sentence
from distsyn.storage.formats.model_directory import ENGLISH_PARSER_DIRECTORY
from scripts.english_segmenter import examples
from scripts.english_segmenter.corpora import read_treebank
from scripts.english_segmenter.evaluate import collect_boundaries, compute_span_f1, read_raw_documents


def test_span_f1_needs_both_ends_of_a_sentence():
    assert compute_span_f1([3, 6, 9], [3, 9]) == pytest.approx(100 * 2 * 1 / (3 + 2))


def test_generated_paragraphs_are_covered_by_their_tokens(monkeypatch):
    monkeypatch.setattr(examples, "SUBSTITUTION_COUNTS", dict.fromkeys(examples.SUBSTITUTION_COUNTS, 200))
    monkeypatch.setattr(examples, "PASSAGE_COUNT", 200)
    sentences = []
    for word, tag in [("Orsk", "PROPN"), ("12", "NUM"), ("material", "NOUN")]:
        sentence = Sentence.from_words(["They", "wrote", "about", word])
        sentence.add_token(".", sentence.ends[-1], ["."])
        sentence.upos = ["PRON", "VERB", "ADP", tag, "PUNCT"]
        sentences.append(sentence)
    paragraphs = list(examples.ExampleGenerator(sentences).iter_paragraphs())
    assert len(paragraphs) == 800
    for paragraph in paragraphs:
        tokens = [paragraph.text[start:end] for start, end in pairwise([0, *paragraph.token_ends])]
        assert all(len(token.split()) == 1 for token in tokens)
        assert not set("{}|\n") & set(paragraph.text)
        assert paragraph.token_ends[-1] == paragraph.sentence_ends[-1] == len(paragraph.text)
        assert paragraph.labelled_span[0] in [0, *paragraph.token_ends]


def compute_sentence_f1(segmenter, documents, gold_sentences):
    predicted = collect_boundaries(map(build_paragraph, segmenter.segment_paragraphs(documents)))
    gold = collect_boundaries([build_paragraph(gold_sentences)])
    assert predicted.text == gold.text
    return compute_span_f1(gold.sentence_ends, predicted.sentence_ends)


@pytest.mark.slow
def test_english_segmenter_splits_scientific_articles(real_data, tmp_path):
    with tarfile.open(real_data / "data/craft/craft-cc-by.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    directory = tmp_path / "craft/dev"
    segmenter = Segmenter.from_directory(ENGLISH_PARSER_DIRECTORY)
    assert compute_sentence_f1(segmenter, read_raw_documents(directory), read_treebank(directory)) >= 98


@pytest.mark.slow
def test_trained_segmenter_splits_chinese_without_spaces(real_data):
    paths = (real_data / f"data/ud-chinese/zh_gsdsimp-ud-{split}.conllu.gz" for split in ("dev", "test"))
    train_sentences, test_sentences = map(read_treebank, paths)
    text = "".join(sentence.reconstruct_text().text for sentence in test_sentences)
    assert compute_sentence_f1(train_on_treebank(train_sentences), [Document("", text)], test_sentences) >= 95
