import unicodedata

from hypothesis import given
from hypothesis import strategies as st

from distsyn.data.normalization import normalize_passage, normalize_sentence
from distsyn.sentence import Passage, Sentence

# Each token as it is written, its words, and whether a space follows it.
TOKENS = st.tuples(
    st.sampled_from(
        [("cat", ["cat"]), ("café", ["café"]), ("한국", ["한국"]), ("Zoë's", ["Zoë", "'s"]), ("às", ["a", "as"])]
    ),
    st.booleans(),
)


def build_sentence(tokens, form):
    sentence = Sentence([], [], [])
    offset = 7
    for (written_form, words), has_trailing_space in tokens:
        written_form = unicodedata.normalize(form, written_form)
        sentence.add_token(written_form, offset, [unicodedata.normalize(form, word) for word in words])
        offset += len(written_form) + has_trailing_space
    return sentence


@given(st.lists(TOKENS, min_size=1, max_size=6))
def test_normalized_sentence_equals_the_sentence_written_in_nfc(tokens):
    nfd_sentence = build_sentence(tokens, "NFD")
    nfc_sentence = build_sentence(tokens, "NFC")
    assert normalize_sentence(nfd_sentence) == nfc_sentence
    assert normalize_sentence(nfc_sentence) is nfc_sentence
    assert nfd_sentence == build_sentence(tokens, "NFD")


def test_passage_marks_follow_the_normalized_text():
    passage = Passage("cafe\u0301 pin\u0303ata", marks=(((6, 13),),), atoms=((0, 5),))
    assert normalize_passage(passage) == Passage("café piñata", marks=(((5, 11),),), atoms=((0, 4),))
