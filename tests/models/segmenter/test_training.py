"""Training a segmenter on treebanks of invented languages in several scripts."""

import random

import pytest

from distsyn.models.segmenter.model import Segmenter
from distsyn.models.segmenter.training import (
    TokenLabels,
    build_paragraph,
    reconstruct_paragraphs,
    train_on_treebank,
    train_segmenter,
)
from distsyn.sentence import Document, Sentence

CHINESE_WORDS = ["今天", "下雨", "我们", "在", "家", "看书", "明天", "去", "公园", "的"]
HINDI_WORDS = ["राम", "घर", "जाता", "है", "वह", "किताब"]
THAI_WORDS = ["แมว", "กิน", "ปลา", "เด็ก", "ชอบ"]
KOREAN_WORDS = ["나는", "학교에", "간다", "책을", "읽는다"]


def build_sentence(tokens, start=0):
    """Return a sentence of `tokens`, each of which may have a leading space."""
    sentence = Sentence([], [], [])
    for token in tokens:
        word = token.lstrip()
        sentence.add_token(word, start + len(token) - len(word), [word])
        start += len(token)
    return sentence


def generate_treebank(words, word_separator, final_tokens, count, seed):
    """Return sentences that are one character apart, as the CoNLL-U reader gives them."""
    rng = random.Random(seed)
    sentences = []
    for _ in range(count):
        first_word, *other_words = rng.choices(words, k=rng.randint(3, 8))
        tokens = [first_word, *(word_separator + word for word in other_words), *final_tokens]
        sentences.append(build_sentence(tokens, sentences[-1].ends[-1] + 1 if sentences else 0))
    return sentences


def segment_text(segmenter, text):
    return [sentence.words for sentence in segmenter.segment_paragraphs([Document("", text)])[0]]


@pytest.mark.parametrize(
    ("words", "word_separator", "train_tokens", "test_tokens", "sentence_separator"),
    [
        pytest.param(CHINESE_WORDS, "", "。", "。", "", id="chinese"),
        pytest.param(CHINESE_WORDS, "", "。", "。", " ", id="chinese with spaces"),
        pytest.param(CHINESE_WORDS, "", "。", "\uff1f", "", id="chinese with an unseen mark"),
        pytest.param(CHINESE_WORDS, "", "。", "。\u201d", "", id="chinese with an unseen closing quote"),
        pytest.param(HINDI_WORDS, " ", "।", "।", " ", id="hindi"),
        pytest.param(KOREAN_WORDS, " ", ".", ".", " ", id="korean"),
        pytest.param(THAI_WORDS, "", "", "", " ", id="thai"),
    ],
)
def test_saved_segmenter_recovers_unseen_sentences(
    tmp_path, words, word_separator, train_tokens, test_tokens, sentence_separator
):
    train_on_treebank(generate_treebank(words, word_separator, train_tokens, 200, seed=0)).save_to_directory(tmp_path)
    gold_sentences = generate_treebank(words, word_separator, test_tokens, 20, seed=1)
    text = sentence_separator.join(sentence.reconstruct_text().text for sentence in gold_sentences)
    assert segment_text(Segmenter.from_directory(tmp_path), text) == [sentence.words for sentence in gold_sentences]


def test_full_stop_ends_a_sentence_before_a_word_that_starts_none_in_training():
    final_tokens = ["《", "看书", "》", "Velmar", "的", "家", "。"]
    segmenter = train_on_treebank(generate_treebank(CHINESE_WORDS, "", final_tokens, 200, seed=0))
    sentences = segment_text(segmenter, "今天下雨。《看书》在家。Velmar去公园。")
    assert [words[0] for words in sentences] == ["今天", "《", "Velmar"]


def test_offsets_determine_paragraphs_and_spaces():
    sentences = [build_sentence(["Go", "."], start) for start in (0, 3, 7, 12)]
    assert [paragraph.text for paragraph in reconstruct_paragraphs(sentences)] == [" Go.Go. Go.", " Go."]


def test_other_corpus_does_not_change_word_conventions():
    treebank_paragraph = build_paragraph([build_sentence(["Send", " e-mail", "."])] * 2)
    other_paragraph = build_paragraph([build_sentence(["Send", " e", "-", "mail", " to", " Prof.", " Orsk", "."])] * 2)
    other_paragraph = other_paragraph._replace(token_labels=TokenLabels.AT_PERIODS)
    segmenter = train_segmenter([treebank_paragraph] * 5 + [other_paragraph] * 50)
    assert segment_text(segmenter, "Send e-mail to Prof. Orsk.") == [["Send", "e-mail", "to", "Prof.", "Orsk", "."]]
