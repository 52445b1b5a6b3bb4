"""`distsyn parse` with real Ray and real Stanza, and the commands that read its shards."""

import json
import os
import shutil
import tarfile

import pyarrow.parquet as pq
import pytest

from distsyn.storage.formats.shards import read_shards
from tests.support import DISTSYN, read_json_records, run_cli, run_subprocess, write_json_records

pytestmark = pytest.mark.slow

DOCUMENTS = ["I don't know.  Bob's dog\nbarks.", "", "# A _ sign\tand " + "x" * 400 + " here.", "word " * 450]


def get_modification_times(directory):
    """Return a value for the directory and for everything in it."""
    return {path: path.stat().st_mtime_ns for path in [directory, *directory.rglob("*")]}


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory, real_data):
    directory = tmp_path_factory.mktemp("inputs")
    write_json_records(directory / "records.jsonl", [{"text": text} for text in DOCUMENTS])
    with tarfile.open(real_data / "data/text/holmes-novels.tar.gz") as archive:
        novel = archive.extractfile("Holmes_Training_Data/HYDE10.TXT").read()
    (directory / "novel.txt").write_bytes(novel[20_000:65_000])
    return directory


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory, stanza_models):
    """A read-only copy of the models."""
    directory = shutil.copytree(stanza_models, tmp_path_factory.mktemp("models") / "stanza")
    run_subprocess("chmod", "-R", "a-w", directory)
    yield directory
    run_subprocess("chmod", "-R", "u+w", directory)


@pytest.fixture(scope="module")
def initial_model_times(model_directory):
    """Permissions do not stop root from writing, so modification times are compared too."""
    return get_modification_times(model_directory)


@pytest.fixture(scope="module")
def parse_command(input_directory, model_directory, initial_model_times):
    return ["parse", input_directory, f"parser.model={model_directory}", "shard_chars=10000", "device=cpu"]


@pytest.fixture(scope="module")
def shard_directory(tmp_path_factory, parse_command):
    directory = tmp_path_factory.mktemp("shards")
    offline_environment = {"HF_HUB_OFFLINE": "1", "STANZA_RESOURCES_URL": "offline", "STANZA_MODEL_URL": "offline"}
    run_subprocess(DISTSYN, *parse_command, "--out", directory, env=os.environ | offline_environment)
    return directory


def test_workers_download_nothing_and_do_not_modify_the_models(shard_directory, model_directory, initial_model_times):
    assert get_modification_times(model_directory) == initial_model_times


def test_manifest_records_the_calibration_of_the_fast_path(shard_directory):
    calibration = json.loads((shard_directory / "manifest.json").read_text())["parser_check"]
    assert calibration["same_arcs"][calibration["route"]] >= calibration["threshold"] == 0.99
    assert calibration["words"] > 2000


def test_every_word_maps_to_its_text_and_has_a_tree(shard_directory, input_directory):
    texts = {f"records.jsonl:{line_number}": text for line_number, text in enumerate(DOCUMENTS, 1)}
    texts["novel.txt"] = (input_directory / "novel.txt").read_text()
    reconstructed_texts = dict.fromkeys(texts, "")
    for sentence in read_shards(shard_directory):
        assert sentence.heads.count(0) == 1
        assert len(sentence) == len(sentence.heads) == len(sentence.relations) == len(sentence.upos) <= 200
        source_words = texts[sentence.doc_id][sentence.starts[0] : sentence.ends[-1]].split()
        assert sentence.reconstruct_text()[0].split() == source_words
        reconstructed_texts[sentence.doc_id] += "".join(source_words)
    assert reconstructed_texts == {doc_id: "".join(text.split()) for doc_id, text in texts.items()}


def test_inspect_agrees_with_the_parquet_files(shard_directory, capsys):
    assert run_cli("inspect", shard_directory, "--json") == 0
    summary = json.loads(capsys.readouterr().out)
    sentence_words = pq.read_table(sorted(shard_directory.glob("*.parquet")))["words"].to_pylist()
    assert summary["sentences"] == len(sentence_words)
    assert summary["words"] == sum(map(len, sentence_words))
    assert summary["documents"] == 5
    assert summary["complete"] is True


def test_rerun_parses_only_missing_shards_with_the_same_result(tmp_path, shard_directory, parse_command):
    copied_directory = shutil.copytree(shard_directory, tmp_path / "copy")
    (copied_directory / "000001.parquet").unlink()
    modification_time = (copied_directory / "000000.parquet").stat().st_mtime_ns
    run_subprocess(DISTSYN, *parse_command, "workers=1", "--out", copied_directory)
    assert (copied_directory / "000000.parquet").stat().st_mtime_ns == modification_time
    assert (copied_directory / "manifest.json").read_text() == (shard_directory / "manifest.json").read_text()
    assert list(read_shards(copied_directory)) == list(read_shards(shard_directory))


def test_export_writes_triples_and_conllu_that_stanza_reads(tmp_path, shard_directory):
    from stanza.utils.conll import CoNLL

    for format_name in ("conllu", "triples"):
        assert run_cli("export", shard_directory, "--format", format_name, "--out", tmp_path / format_name) == 0
    exported_sentences = CoNLL.conll2doc(str(tmp_path / "conllu")).sentences
    for exported, sentence in zip(exported_sentences, read_shards(shard_directory), strict=True):
        expected_arcs = list(zip(sentence.words, sentence.heads, sentence.relations, strict=True))
        assert [(word.text, word.head, word.deprel) for word in exported.words] == expected_arcs
    assert "\n2-3\tdon't\t_\t_\t_\t_\t_\t_\t_\t_\n2\tdo\t" in (tmp_path / "conllu").read_text()
    triples = (tmp_path / "triples").read_text()
    assert "\nI\tnsubj\tknow\ndo\taux\tknow\nn't\tadvmod\tknow\nknow\troot\tROOT\n.\tpunct\tknow\n\n" in triples
    assert run_cli("export", shard_directory, "--format", "triples", "--out", tmp_path / "conllu") == 2


def test_generated_questions_are_held_out_of_training_and_pretraining(tmp_path, shard_directory):
    assert run_cli("questions", "generate", shard_directory, "--out", tmp_path, "--count", 200) == 0
    questions = {split: read_json_records(tmp_path / f"{split}.jsonl") for split in ("train", "dev", "test")}
    source_sentences = {
        split: {record["question"].replace("___", record["answer"]) for record in records}
        for split, records in questions.items()
    }
    pretraining_sentences = {sentence.reconstruct_text()[0] for sentence in read_shards(tmp_path / "text")}
    assert source_sentences["train"] <= pretraining_sentences
    assert not (source_sentences["dev"] | source_sentences["test"]) & pretraining_sentences
    assert all(len(set(record["options"])) == 4 for record in questions["train"])
    assert {record["options"].index(record["answer"]) for record in questions["train"]} == {0, 1, 2, 3}
