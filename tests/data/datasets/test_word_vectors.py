import unicodedata

import pytest

from distsyn.data.datasets.word_vectors import read_vectors
from distsyn.errors import UserError


def write_and_read(directory, content, vocabulary):
    (directory / "v.vec").write_text(content)
    return {word: vector.tolist() for word, vector in read_vectors(directory / "v.vec", vocabulary).items()}


@pytest.mark.parametrize("header", ["", "3 2\n", "\n3\t2 \n"])
@pytest.mark.parametrize("first_word", ["\xa0", "at home", ". . .", "the 5", "1990"])
def test_the_first_row_does_not_set_the_dimension(tmp_path, header, first_word):
    content = f"{header}{first_word} 9 9\nthe 1 2\notter\t3\t4 \n"
    assert write_and_read(tmp_path, content, {"the", "otter", "at"}) == {"the": [1, 2], "otter": [3, 4]}


def test_words_are_normalized_to_nfc(tmp_path):
    content = unicodedata.normalize("NFD", "café 1 2\n")
    assert write_and_read(tmp_path, content, {"café"}) == {"café": [1, 2]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1 3\nthe 0.1 0.2\n", "v.vec:2: expected a word and 3 numbers"),
        ("1 2\nthe 0.1 0.2 0.3\n", "v.vec:2: expected a word and 2 numbers"),
        ("a 1 2\nthe 1 nan\n", "v.vec:2: expected a word and 2 numbers"),
        ("the,0.1,0.2\n", "separated by spaces or tabs"),
        ("the 0,1 0,2\n", "with a decimal point"),
        ("a 0.1 0.2\n", "none of the task's words"),
    ],
)
def test_errors_name_the_cause(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        write_and_read(tmp_path, content, {"the"})
