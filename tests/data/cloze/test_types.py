import pytest

from distsyn.data.cloze.blanks import fill_blanks
from distsyn.data.cloze.types import classify_question
from distsyn.parsers import BuiltinConfig


@pytest.fixture(scope="module")
def parser():
    return BuiltinConfig().build("cpu")


@pytest.mark.parametrize(
    ("question", "options", "expected"),
    [
        ("She _ to school yesterday.", "went|goes|has gone|will go", "tense"),
        ("I saw smoke _ from the house.", "rising|to rise|rose|risen", "non-finite verb"),
        ("They _ the glasses in boxes.", "packed|carried|pressed|delivered", "verb choice"),
        ("Please _ the knives.", "put away|put up|put on|put together", "collocation"),
        ("It was a race _ time.", "against|by|for|over", "preposition"),
        ("He plays _ piano.", "the|a|an|", "article"),
        ("You _ smoke here.", "mustn't|needn't|can|might", "modal verb"),
        ("This is the house _ I live.", "where|which|what|that", "clause link"),
        ("They have never been _ .", "more popular|popular|most popular|the most popular", "word form"),
        ("It was not _ that.", "half as good as|as half good as|as good as half|good as half as", "word order"),
        ("Thank you! _ .", "My pleasure|No way|Of course|Go ahead", "clause or reply"),
        ("He opened the _ .", "door|river|idea|sky", "noun choice"),
    ],
)
def test_question_type_follows_tags_and_stems(parser, question, options, expected):
    passages = [fill_blanks(question.split("_"), [option]) for option in options.split("|")]
    (answer_sentence,) = parser.parse_passages(passages[:1], False)
    assert classify_question(passages, 0, answer_sentence) == expected
