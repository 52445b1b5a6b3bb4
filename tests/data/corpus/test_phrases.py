import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from distsyn.data.corpus.phrases import PhraseMatcher, normalize_phrases

SENTENCES = st.lists(st.lists(st.sampled_from(["a", "A", "b", "c", "x", ","]), max_size=9), max_size=6)
PHRASES = st.lists(st.lists(st.sampled_from("abc"), min_size=1, max_size=4).map(tuple), max_size=6)


@given(SENTENCES)
def test_each_phrase_is_lower_cased_without_its_punctuation(sentences):
    expected_phrases = [tuple(word.lower() for word in words if word != ",") for words in sentences]
    assert normalize_phrases(pa.array(sentences, pa.list_(pa.string()))) == expected_phrases


@given(SENTENCES, PHRASES)
def test_phrases_match_within_sentences_ignoring_case_and_punctuation(sentences, phrases):
    matcher = PhraseMatcher(phrases)
    normalized_sentences = ["".join(words).lower().replace(",", "") for words in sentences]
    expected_matches = [
        (sentence_index, phrase_index)
        for sentence_index, sentence in enumerate(normalized_sentences)
        for phrase_index, phrase in enumerate(matcher.phrases)
        if "".join(phrase) in sentence
    ]
    matches = matcher.find_matches(pa.array(sentences, pa.list_(pa.string())))
    assert list(zip(matches.sentence_indices, matches.phrase_indices, strict=True)) == expected_matches
