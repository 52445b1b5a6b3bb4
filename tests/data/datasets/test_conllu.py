import pytest

from distsyn.data.datasets.conllu import format_conllu, read_entries
from distsyn.data.io.sources import read_sources
from distsyn.errors import UserError

TREEBANK = """\
# newdoc id = one
# sent_id = s1
1-2 Don't _ _ _ _ _ _ _ _
1 Do do AUX _ _ 3 aux _ _
2 n't not PART _ _ 3 advmod _ _
3 go go VERB _ _ 0 root _ SpaceAfter=No
3.1 go go VERB _ _ _ _ _ _
4 # # SYM _ _ 3 punct _ _

# newpar
# sent_id = s2
1-2 du _ _ _ _ _ _ _ _
1 de de ADP _ _ 3 case _ _
2 le le DET _ _ 3 det _ _
3 _ _ NOUN _ _ 0 root _ _
"""
TREEBANK = "".join(line if line[0] == "#" else line.replace(" ", "\t") for line in TREEBANK.splitlines(True))


def read_sentences(path):
    return [entry.sentence for source in read_sources(path) for entry in read_entries(source)]


def write_and_read(directory, content):
    (directory / "a.conllu").write_text(content, newline="")
    return read_sentences(directory / "a.conllu")


def test_words_multiword_tokens_and_offsets_round_trip(tmp_path):
    first, second = write_and_read(tmp_path, TREEBANK)
    assert first.words == ["Do", "n't", "go", "#"]
    assert first.heads == [3, 3, 0, 3]
    assert first.reconstruct_text()[0] == "Don't go#"
    assert second.spans == [(11, 13), (11, 13), (14, 15)]
    assert second.reconstruct_text()[0] == "du _"
    content = "".join(format_conllu(sentence, sent_id=1, new_document=False) for sentence in (first, second))
    for copy, original in zip(write_and_read(tmp_path, content), (first, second), strict=True):
        assert copy.reconstruct_text() == original.reconstruct_text()
        assert (copy.heads, copy.lemmas) == (original.heads, original.lemmas)


@pytest.mark.parametrize(
    ("comment", "exact_spacing", "expected_gap"),
    [("", True, 0), ("", False, 1), ("# newpar\n", True, 2), ("# newpar\n", False, 2)],
)
def test_exact_spacing_joins_sentences_of_one_paragraph(tmp_path, comment, exact_spacing, expected_gap):
    path = tmp_path / "a.conllu"
    path.write_text(TREEBANK.replace("punct\t_\t_", "punct\t_\tSpaceAfter=No").replace("# newpar\n", comment))
    first, second = (entry.sentence for source in read_sources(path) for entry in read_entries(source, exact_spacing))
    assert second.starts[0] - first.ends[-1] == expected_gap


def test_line_endings_and_extra_blank_lines_are_ignored(tmp_path):
    content = "\ufeff" + TREEBANK.replace("\n\n", "\n \n\n").replace("\n", "\r\n").rstrip()
    assert write_and_read(tmp_path, content) == write_and_read(tmp_path, TREEBANK)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("0\troot\t_\tSpace", "1\troot\t_\tSpace", "a.conllu:3: sentence s1 is not a tree: word . is its own ancestor"),
        ("3\taux", "9\taux", "sentence s1 is not a tree: it has no word 9"),
        ("3\taux", "_\taux", "a.conllu:3: .*a number for its HEAD"),
        ("\tDo\tdo\t", " Do do ", "a.conllu:4: expected CoNLL-U's ten columns"),
        ("\n\n", "\n", "a.conllu:11: expected word 5"),
    ],
)
def test_errors_name_the_line_and_the_cause(tmp_path, old, new, message):
    with pytest.raises(UserError, match=message):
        write_and_read(tmp_path, TREEBANK.replace(old, new))


def test_ewt_has_its_published_counts(real_data):
    sentences = read_sentences(real_data / "data/ud-ewt/en_ewt-ud-dev.conllu.gz")
    assert len(sentences) == 2001
    assert sum(map(len, sentences)) == 25_147
    assert sum(len(sentence.multiwords) for sentence in sentences) == 359
