"""`distsyn evaluate-parser` gives the scores of the official script on the original file."""

import gzip
import io
import json

import pytest
from udtools import udeval

from distsyn.data.datasets.conllu import format_conllu
from distsyn.inference.parser_evaluation import compute_f1_scores, join_paragraphs, read_gold_sentences
from distsyn.parsers import BuiltinConfig, StanzaConfig
from tests.support import run_cli

TREEBANK = """# newdoc id = first
1	Dogs	dog	NOUN	_	_	2	nsubj	_	_
2	bark	bark	VERB	_	_	0	root	_	SpaceAfter=No
3	.	.	PUNCT	_	_	2	punct	_	_

1-2	Don't	_	_	_	_	_	_	_	_
1	Do	do	AUX	_	_	3	aux	_	_
2	n't	not	PART	_	_	3	advmod	_	_
3	run	run	VERB	_	_	0	root	_	_

# newpar
1	Stop	stop	VERB	_	_	0	root	_	_

# newdoc id = second
1	Go	go	VERB	_	_	0	root	_	_

"""


@pytest.fixture
def treebank_path(tmp_path):
    path = tmp_path / "treebank.conllu"
    path.write_text(TREEBANK)
    return path


def test_raw_text_keeps_paragraphs_and_hides_sentence_boundaries(treebank_path):
    paragraphs = join_paragraphs(read_gold_sentences(treebank_path))
    assert [paragraph.text for paragraph in paragraphs] == ["Dogs bark. Don't run", "Stop", "Go"]


def test_adjacent_sentences_are_joined_without_a_space(treebank_path):
    treebank_path.write_text("1\t好\t_\tADJ\t_\t_\t0\troot\t_\tSpaceAfter=No\n\n" * 2, "utf-8")
    assert [paragraph.text for paragraph in join_paragraphs(read_gold_sentences(treebank_path))] == ["好好"]


def test_one_wrong_relation_lowers_only_the_labelled_scores(treebank_path):
    predicted_sentences = read_gold_sentences(treebank_path)
    predicted_sentences[0].relations[0] = "obj"
    scores = compute_f1_scores(read_gold_sentences(treebank_path), predicted_sentences)
    assert {name: f1 for name, f1 in scores.items() if f1 < 1} == {"las": 7 / 8, "clas": 5 / 6, "blex": 5 / 6}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "contains no sentences"),
        ("1\tGo\t_\t_\t_\t_\t_\t_\t_\t_\n", "treebank.conllu:1: this sentence has no gold tree"),
        ("Dogs bark.\n", "treebank.conllu:1: expected CoNLL-U's ten columns"),
    ],
)
def test_file_without_gold_trees_is_refused(treebank_path, content, message, capsys):
    treebank_path.write_text(content)
    assert run_cli("evaluate-parser", treebank_path) == 2
    assert message in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["builtin", "stanza"])
def test_scores_equal_the_official_script_on_the_original_file(treebank_path, real_data, stanza_models, kind, capsys):
    content = gzip.decompress((real_data / "data/ud-ewt/en_ewt-ud-test.conllu.gz").read_bytes()).decode()
    treebank_path.write_text("\n\n".join(content.split("\n\n")[:40]) + "\n\n", "utf-8")
    overrides = [f"parser.model={stanza_models}"] if kind == "stanza" else []
    assert run_cli("evaluate-parser", treebank_path, *overrides, "device=cpu", "--json") == 0
    scores = json.loads(capsys.readouterr().out)

    config = StanzaConfig(model=stanza_models) if kind == "stanza" else BuiltinConfig()
    sentences = config.build("cpu").parse_documents(join_paragraphs(read_gold_sentences(treebank_path)))
    predicted_text = "".join(format_conllu(sentence, 1, False) for sentence in sentences)
    treebanks = [udeval.load_conllu(io.StringIO(text), "", {}) for text in (treebank_path.read_text(), predicted_text)]
    expected_scores = {name.lower(): score.f1 for name, score in udeval.evaluate(*treebanks).items()}
    assert scores.items() <= expected_scores.items()
    assert 0.5 < scores["las"] < 1
    assert ("lemmas" in scores) == (kind == "stanza")
