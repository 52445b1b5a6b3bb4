"""Counts and searches of triples equal a literal loop over the sentences."""

import json
import random
import tarfile
from collections import Counter
from itertools import islice

import duckdb
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import distsyn
from distsyn.analysis import triples
from distsyn.analysis.triples import FIELDS
from distsyn.sentence import Sentence
from tests.support import PROJECT_ROOT, run_cli, write_parsed_corpus

WORDS = ["cat", "Cat", "sees", "root", "Éa", "it's", "%", "a=b", '") OR true --', "'; DROP TABLE triples; --", "?"]
RELATIONS = ["nsubj", "nsubj:pass", "obj"]
TAGS = ["NOUN", "VERB"]


def generate_sentence(generator):
    sentence = Sentence.from_words(generator.choices(WORDS, k=generator.randint(1, 8)), "document")
    word_ids = generator.sample(range(1, len(sentence) + 1), len(sentence))
    head_ids = {word_id: generator.choice(word_ids[:index] or [0]) for index, word_id in enumerate(word_ids)}
    sentence.heads = [head_ids[word_id] for word_id in sorted(word_ids)]
    sentence.relations = [generator.choice(RELATIONS) if head else "root" for head in sentence.heads]
    sentence.upos = generator.choices(TAGS, k=len(sentence))
    sentence.lemmas = [word[:2] for word in sentence.words]
    return sentence


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    generator = random.Random(0)
    sentence_lists = [[generate_sentence(generator) for _ in range(count)] for count in (30, 0, 1, 20, 9, 25)]
    return write_parsed_corpus(tmp_path_factory.mktemp("triples") / "it's [a]*=b", *sentence_lists)


def iter_expected_matches(directory, conditions, ignore_case):
    """Yield the sentence number, the word index and the fields of each match."""
    convert_case = str.lower if ignore_case else str
    for sentence_number, sentence in enumerate(distsyn.read_shards(directory), 1):
        values_by_suffix = {
            "": list(map(convert_case, sentence.words)),
            "_lemma": list(map(convert_case, sentence.lemmas)),
            "_tag": sentence.upos,
        }
        for index, head in enumerate(sentence.heads):
            fields = {"relation": sentence.relations[index]}
            for suffix, values in values_by_suffix.items():
                fields[f"dependent{suffix}"] = values[index]
                fields[f"head{suffix}"] = values[head - 1] if head else "ROOT"
            if all(fields[name] in [*values, *map(convert_case, values)] for name, values in conditions.items()):
                yield sentence_number, index, fields


def select_values(field_name):
    choices = {"words": WORDS, "lemmas": [word[:2] for word in WORDS], "upos": TAGS, "relations": RELATIONS}
    return st.lists(st.sampled_from(choices[FIELDS[field_name].column]), min_size=1, max_size=3)


CONDITIONS = st.lists(st.sampled_from(list(FIELDS)), max_size=3).flatmap(
    lambda names: st.fixed_dictionaries({name: select_values(name) for name in names})
)


@pytest.mark.slow
@settings(max_examples=20)
@given(CONDITIONS, st.lists(st.sampled_from(list(FIELDS)), min_size=1, max_size=3), st.booleans())
def test_count_and_search_equal_a_literal_loop(shards, conditions, group_fields, ignore_case):
    expected_matches = list(iter_expected_matches(shards, conditions, ignore_case))
    expected_counts = Counter(tuple(fields[name] for name in group_fields) for _, _, fields in expected_matches)
    counts = distsyn.count_triples(shards, by=group_fields, ignore_case=ignore_case, **conditions)
    assert list(counts.items()) == sorted(expected_counts.items(), key=lambda item: (-item[1], item[0]))

    matches = distsyn.search_triples(shards, ignore_case=ignore_case, **conditions)
    assert [(match.sentence_number, match.word_index) for match in matches] == [match[:2] for match in expected_matches]


def test_match_has_its_sentence_and_triple(shards):
    sentences = list(distsyn.read_shards(shards))
    matches = list(distsyn.search_triples(shards, head="ROOT"))
    assert [match.sentence for match in matches] == sentences
    assert [match.triple for match in matches] == [(s.words[s.heads.index(0)], "root", "ROOT") for s in sentences]


def test_search_reads_only_the_first_shards_for_the_first_match(shards, monkeypatch):
    read_paths = []
    read_table = triples.read_table
    monkeypatch.setattr(triples, "count_cores", lambda: 1)
    monkeypatch.setattr(triples, "read_table", lambda *a, **k: read_paths.append(a[0]) or read_table(*a, **k))
    assert len(list(islice(distsyn.search_triples(shards), 1))) == 1
    assert 1 <= len(set(read_paths)) <= 2


def test_labels_match_in_either_case_and_words_in_either_normalization_form(shards):
    expected_counts = distsyn.count_triples(shards, by="head", dependent="Éa", relation="obj", head_tag="NOUN")
    assert expected_counts
    counts = distsyn.count_triples(shards, by="head", dependent="E\u0301a", relation="OBJ", head_tag="noun")
    assert counts == expected_counts


def test_count_command_prints_the_most_frequent_rows_and_the_totals(shards, capsys):
    expected_counts = distsyn.count_triples(shards, by="dependent", head=["a=b", "it's"])
    command = ["triples", "count", shards, "head=a=b", "head=it's", "--by", "dependent"]
    assert run_cli(*command, "--limit", 2) == 0
    output = capsys.readouterr()
    expected_lines = [f"{count}\t{word}" for word, count in expected_counts.most_common(2)]
    assert output.out.splitlines() == ["count\tdependent", *expected_lines]
    assert f"{expected_counts.total()} triples match. Printed 2 of {len(expected_counts)} rows." in output.err

    assert run_cli(*command, "--limit", 0, "--json") == 0
    records = map(json.loads, capsys.readouterr().out.splitlines())
    assert {record["dependent"]: record["count"] for record in records} == expected_counts


def test_search_command_numbers_sentences_as_inspect_does(shards, capsys):
    assert run_cli("triples", "search", shards, "dependent=%", "--limit", 0, "--json") == 0
    last_record = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert run_cli("inspect", shards, "--sentence", last_record["sentence"]) == 0
    assert capsys.readouterr().out.splitlines()[1] == last_record["text"]


def test_control_characters_are_not_printed(tmp_path, capsys):
    sentence = Sentence(["a\x1b[2J\tb"], [0], [7], heads=[0], relations=["root"], upos=["X"])
    assert run_cli("triples", "count", write_parsed_corpus(tmp_path, [sentence]), "--by", "dependent") == 0
    assert capsys.readouterr().out == "count\tdependent\n1\ta\ufffd[2J\ufffdb\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["relaton=obj"], "Did you mean 'relation'?"),
        (["cat"], "Write FIELD=VALUE"),
        (["head="], "Write FIELD=VALUE"),
        (["--by", "count(*)"], "no field 'count(*)'"),
        (["--by", ""], "at least one field"),
    ],
)
def test_invalid_query_is_refused(shards, arguments, message, capsys):
    assert run_cli("triples", "count", shards, *arguments) == 2
    assert message in capsys.readouterr().err


def test_shards_of_the_first_release_are_counted_but_have_no_lemmas(tmp_path):
    with tarfile.open(PROJECT_ROOT / "tests/compatibility/release-0.1.0.tar.xz") as archive:
        archive.extractall(tmp_path, [member for member in archive if "./shards" in member.name], filter="data")
    directory = tmp_path / "shards"
    expected_counts = Counter(triple for sentence in distsyn.read_shards(directory) for triple in sentence.triples())
    assert distsyn.count_triples(directory) == expected_counts
    with pytest.raises(distsyn.UserError, match=r"000000\.parquet has sentences without lemmas.*parser\.kind=stanza"):
        distsyn.count_triples(directory, by="head_lemma")
    with pytest.raises(distsyn.UserError, match="without lemmas"):
        next(distsyn.search_triples(directory, dependent_lemma="be"))


def test_damaged_shard_fails_the_count(tmp_path):
    sentences = [generate_sentence(random.Random(seed)) for seed in range(20)]
    write_parsed_corpus(tmp_path, sentences, sentences)
    path = tmp_path / "000001.parquet"
    path.write_bytes(path.read_bytes().replace(b"sees", b"seas", 1))
    with pytest.raises(distsyn.UserError, match=r"Cannot read .*000001\.parquet"):
        distsyn.count_triples(tmp_path)


def test_database_loads_no_extension_and_reads_no_file(shards):
    with triples._connect_database() as connection:
        for name in ("autoinstall_known_extensions", "autoload_known_extensions", "enable_external_access"):
            assert connection.execute("SELECT current_setting(?)", [name]).fetchone() == (False,)
        with pytest.raises(duckdb.PermissionException):
            connection.execute("FROM read_text(?)", [str(PROJECT_ROOT / "LICENSE")])
