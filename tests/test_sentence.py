from hypothesis import given
from hypothesis import strategies as st

from distsyn.sentence import Multiword, Sentence


def build_french_sentence():
    return Sentence(["Va", "à", "le", "lit", "."], [4, 8, 8, 11, 14], [6, 10, 10, 14, 15], [Multiword(8, 10, "au")])


def build_parsed_sentence(text, heads):
    sentence = Sentence.from_words(text.split())
    sentence.heads = heads
    sentence.relations = [f"relation{head}" for head in heads]
    return sentence


def test_reconstructed_text_restores_multiword_tokens_and_collapses_white_space():
    assert build_french_sentence().reconstruct_text() == ("Va au lit.", [(0, 2), (3, 5), (3, 5), (6, 9), (9, 10)])


def test_splitting_keeps_the_words_of_a_token_together():
    parts = build_french_sentence().split_by_length(3)
    assert [part.reconstruct_text().text for part in parts] == ["Va", "au lit."]


@given(st.integers(1, 200), st.integers(1, 50))
def test_split_parts_respect_max_words_and_concatenate_to_the_original(word_count, max_words):
    sentence = Sentence.from_words(["w"] * word_count)
    parts = sentence.split_by_length(max_words)
    assert max(map(len, parts)) <= max_words
    assert Sentence.concatenate_sentences(parts) == sentence


def test_isolated_span_becomes_one_word_by_splitting_or_merging():
    text = "xdrug1y and drug 2"
    sentence = Sentence.from_words(text.split()).isolate_spans(text, [(1, 6), (12, 18)])
    assert sentence.words == ["x", "drug1", "y", "and", "drug 2"]


def test_concatenated_trees_keep_their_arcs():
    first = build_parsed_sentence("a cat sees", [2, 3, 0])
    second = build_parsed_sentence("the old dog likes", [3, 3, 4, 0])
    assert list(Sentence.concatenate_sentences([first, second]).triples()) == [*first.triples(), *second.triples()]


def test_concatenated_confidence_is_the_mean_over_words_unless_a_part_has_none():
    first = build_parsed_sentence("a cat sees", [2, 3, 0])
    second = build_parsed_sentence("yes", [0])
    first.confidence = 0.5
    assert Sentence.concatenate_sentences([first, second]).confidence is None
    second.confidence = 1.0
    assert Sentence.concatenate_sentences([first, second]).confidence == 0.625
