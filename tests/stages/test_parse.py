"""`distsyn parse` with the built-in parser on real Ray."""

import json
import os
import shutil
import subprocess

import pytest

import distsyn
from distsyn.distributed.workers.driver import RayDriver
from distsyn.errors import UserError
from distsyn.stages.parse import ParseConfig, ParseStage
from parsing_workers.cluster import start_node
from tests.support import (
    DISTSYN,
    WORKER_COUNT,
    compute_arc_agreement,
    generate_paragraphs,
    get_modification_times,
    read_json_records,
    read_manifest,
    run_cli,
    run_subprocess,
    write_json_records,
)

PARAGRAPHS = generate_paragraphs(60)
DOCUMENTS = ["", " \n", "One paragraph.\n\n\nAnd another.", *(f"Tiny {index}." for index in range(300))]
FRENCH_TEXT = "Le chat dort sur la table pendant que les enfants jouent dans le jardin."
FOREIGN_DOCUMENTS = [f"Chapitre 1\n\n{FRENCH_TEXT}", *[FRENCH_TEXT] * 59]  # More than max_rejected of the records.
TREEBANK = """\
1-2 Don't _ _ _ _ _ _ _ _
1 Do do AUX _ _ 3 aux _ _
2 n't not PART _ _ 3 advmod _ _
3 go go VERB _ _ 0 root _ SpaceAfter=No
4 # # SYM _ _ 3 punct _ _
""".replace(" ", "\t")


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("inputs")
    outliers = ["word " * 5000, "x" * 100_000]
    (directory / "book.txt").write_text("\n\n".join([*PARAGRAPHS[:30], *outliers, *PARAGRAPHS[30:]]))
    with write_json_records(directory / "documents.jsonl", [{"text": text} for text in DOCUMENTS]).open("a") as file:
        file.write("{broken\n")
    write_json_records(directory / "foreign.jsonl", [{"text": text} for text in FOREIGN_DOCUMENTS])
    (directory / "gold.conllu").write_text(f"# newdoc id = one\n{TREEBANK}")
    (directory / "small").mkdir()
    for index in range(500):
        (directory / "small" / f"{index:03}.txt").write_text(f"File {index}.")
    return directory


@pytest.fixture(scope="module")
def parse_command(input_directory):
    return ["parse", input_directory, "shard_chars=5000", "device=cpu"]


@pytest.fixture(scope="module")
def shard_directory(tmp_path_factory, parse_command):
    """Parsed under a TMPDIR that is too long for a socket path."""
    directory = tmp_path_factory.mktemp("shards")
    temporary_directory = tmp_path_factory.mktemp("tmp") / ("t" * 150)
    temporary_directory.mkdir()
    environment = os.environ | {"TMPDIR": str(temporary_directory)}
    run_subprocess(DISTSYN, *parse_command, f"workers={WORKER_COUNT}", "--out", directory, env=environment)
    return directory


@pytest.mark.slow
def test_outliers_are_split_or_rejected_without_affecting_other_paragraphs(shard_directory):
    offset = len("\n\n".join(PARAGRAPHS[:30])) + 2
    first_split = read_json_records(shard_directory / "split.jsonl")[0]
    first_rejection = read_json_records(shard_directory / "rejected.jsonl")[0]
    assert (first_split["file"], first_split["offset"]) == ("book.txt", offset)
    assert "a sentence of 4,000 words" in first_split["reason"]
    assert (first_rejection["file"], first_rejection["offset"]) == ("book.txt", offset + 25_002)
    sentences = [sentence for sentence in distsyn.read_shards(shard_directory) if sentence.doc_id == "book.txt"]
    assert max(map(len, sentences)) <= 200
    normal_sentences = [sentence for sentence in sentences if sentence.words[0] != "word"]
    assert compute_arc_agreement(normal_sentences, distsyn.parse(["\n\n".join(PARAGRAPHS)])[0]) >= 0.995


@pytest.mark.slow
def test_every_document_is_counted_and_every_sentence_maps_to_its_text(shard_directory, input_directory):
    texts = {f"documents.jsonl:{line_number}": text for line_number, text in enumerate(DOCUMENTS, 1)}
    texts |= {str(path.relative_to(input_directory)): path.read_text() for path in input_directory.rglob("*.txt")}
    reconstructed_texts = dict.fromkeys(texts, "")
    sentences = list(distsyn.read_shards(shard_directory))
    for sentence in sentences:
        if sentence.doc_id in texts:
            source_text = texts[sentence.doc_id][sentence.starts[0] : sentence.ends[-1]]
            assert sentence.reconstruct_text()[0].split() == source_text.split()
            reconstructed_texts[sentence.doc_id] += "".join(source_text.split())
    expected_texts = {doc_id: "".join(text.replace("x" * 100_000, "").split()) for doc_id, text in texts.items()}
    assert reconstructed_texts == expected_texts

    parsed_ids = {sentence.doc_id for sentence in sentences}
    rejections = read_json_records(shard_directory / "rejected.jsonl")
    rejected_ids = {record["doc_id"] for record in rejections if record["file"] != "foreign.jsonl"} - parsed_ids
    assert rejected_ids == {"documents.jsonl:1", "documents.jsonl:2", "documents.jsonl:304"}
    manifest = read_manifest(shard_directory)
    assert manifest["documents"] == len(texts) + 2 + len(FOREIGN_DOCUMENTS)
    assert manifest["parsed_documents"] == len(parsed_ids) == 803
    assert manifest["rejected_documents"] == 3 + len(FOREIGN_DOCUMENTS)
    assert len(manifest["shards"]) < 10


@pytest.mark.slow
def test_foreign_documents_in_a_mixed_corpus_are_rejected(shard_directory):
    records = [
        record for record in read_json_records(shard_directory / "rejected.jsonl") if record["file"] == "foreign.jsonl"
    ]
    assert len(records) == len(FOREIGN_DOCUMENTS) + 1
    assert all("parser.kind=stanza parser.lang=fr" in record["reason"] for record in records)


@pytest.mark.slow
def test_treebank_keeps_its_trees_and_inspect_prints_them(shard_directory, capsys):
    sentences = list(distsyn.read_shards(shard_directory))
    sentence_number = [sentence.doc_id for sentence in sentences].index("gold.conllu:1") + 1
    assert sentences[sentence_number - 1].confidence == 1
    assert all(0 <= sentence.confidence <= 1 for sentence in sentences)
    assert run_cli("inspect", shard_directory, "--sentence", sentence_number) == 0
    tree_lines = ["root: go (3, VERB)", "├─ aux: Do (1, AUX)", "├─ advmod: n't (2, PART)", "└─ punct: # (4, SYM)"]
    assert capsys.readouterr().out.splitlines()[1:] == ["Don't go#", *tree_lines]
    assert run_cli("inspect", shard_directory, "--json") == 0
    summary = json.loads(capsys.readouterr().out)
    assert sum(summary["relations"].values()) == summary["words"] == sum(map(len, sentences))
    assert summary["sentence_lengths"]["11-20"] == sum(10 < len(sentence) <= 20 for sentence in sentences)


def test_more_workers_than_allocated_cores_are_refused(tmp_path, parse_command, capsys, monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    assert run_cli(*parse_command, "workers=2", "--out", tmp_path / "shards") == 2
    assert "workers=2, but 1 cores can run at most 1" in capsys.readouterr().err
    assert not (tmp_path / "shards").exists()


@pytest.mark.parametrize(
    ("values", "expected_count"), [({}, 8), ({"parser": {"kind": "stanza"}}, 2), ({"workers": 8}, 8)]
)
def test_default_worker_count_fits_the_allocated_memory(values, expected_count, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64))
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "8")
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "1024")
    assert ParseConfig.model_validate(values).count_worker_cores() == expected_count


@pytest.mark.slow
def test_existing_cluster_is_joined_only_with_its_token(tmp_path):
    input_path = tmp_path / "text.txt"
    input_path.write_text("one sentence. or two\nand another line")
    with start_node("a" * 64, cpu_count=1, gpu_count=0) as cluster:
        overrides = [f"ray_address={cluster.address}", "text.layout=sentence_per_line"]
        parse_command = [DISTSYN, "parse", input_path, *overrides, "--out", tmp_path / "shards"]
        result = subprocess.run(
            parse_command, env=os.environ | {"RAY_AUTH_TOKEN": "b" * 64}, capture_output=True, text=True
        )
        assert result.returncode == 2
        assert "Cannot join the Ray cluster" in result.stderr
        run_subprocess(*parse_command, env=os.environ | {"RAY_AUTH_TOKEN": "a" * 64})
    assert list(map(len, distsyn.read_shards(tmp_path / "shards"))) == [5, 3]


@pytest.mark.slow
def test_other_settings_are_refused_and_other_resources_redo_nothing(
    tmp_path, shard_directory, parse_command, input_directory, capsys
):
    modification_times = get_modification_times(shard_directory.iterdir())
    changed_inputs = shutil.copytree(input_directory, tmp_path / "changed")
    (changed_inputs / "small/000.txt").write_text("File 1.")
    for arguments, expected_difference in [
        ([*parse_command, "parser.kind=rule"], "parser.kind: builtin -> rule"),
        ([*parse_command, "parser.max_words=50"], "parser.max_words: 200 -> 50"),
        ([*parse_command, "parser.check_language=false"], "parser.check_language: "),
        (["parse", changed_inputs, *parse_command[2:]], "inputs: "),
    ]:
        assert run_cli(*arguments, "--out", shard_directory) == 2
        assert expected_difference in capsys.readouterr().err
    assert run_cli(*parse_command, "workers=1", "--out", shard_directory) == 0
    assert modification_times == get_modification_times(shard_directory.iterdir())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"text": " "}\n{', "text.jsonl:2: not valid JSON"),
        ('{"text": " "}\n', "holds no words"),
        ("", "holds no words"),
        (json.dumps({"text": FRENCH_TEXT}), "parser.kind=stanza parser.lang=fr"),
    ],
)
def test_input_with_nothing_to_parse_is_refused_before_any_work(tmp_path, content, message, capsys):
    (tmp_path / "text.jsonl").write_text(content)
    assert run_cli("parse", tmp_path / "text.jsonl", "--out", tmp_path / "shards") == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "shards").exists()


@pytest.mark.parametrize("argument", ["", "inputs=[]", "inputs=", "missing.txt", "missing/*.txt"])
def test_sample_text_never_replaces_a_named_input(tmp_path, argument, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_cli("parse", argument, "--out", "shards") == 2
    assert not (tmp_path / "shards").exists()


@pytest.mark.slow
def test_language_of_a_corpus_is_not_judged_by_its_start(tmp_path):
    french_text = f"{FRENCH_TEXT}\n\n" * 1500
    (tmp_path / "text.txt").write_text(french_text + "\n\n".join(PARAGRAPHS * 20))
    ParseStage().validate_config(ParseConfig(inputs=[tmp_path / "text.txt"]), tmp_path / "shards")

    (tmp_path / "text.txt").write_text("\n\n".join(PARAGRAPHS * 2))
    (tmp_path / "z.txt").write_text(french_text)
    inputs = [tmp_path / "text.txt", tmp_path / "z.txt"]
    with pytest.raises(UserError, match="max_rejected=1"):
        ParseStage().validate_config(ParseConfig(inputs=inputs), tmp_path / "shards")
    ParseStage().validate_config(ParseConfig(inputs=inputs, max_rejected=1), tmp_path / "shards")


@pytest.mark.parametrize(
    "filename", ["000000.parquet", "config.yaml", "manifest.json", "rejected.jsonl", "split.jsonl"]
)
def test_user_files_in_the_output_directory_are_not_overwritten(tmp_path, parse_command, filename, capsys):
    (tmp_path / filename).write_text("{}")
    assert run_cli(*parse_command, "--out", tmp_path) == 2
    assert filename in capsys.readouterr().err
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {filename: "{}"}


def test_only_rendezvous_files_are_removed_as_stale(tmp_path):
    user_paths = [tmp_path / ".ray-notes/1.json", tmp_path / ".distsyn-rendezvous-1.0.0/notes.txt"]
    stale_paths = [tmp_path / ".distsyn-rendezvous-1.0.0/1.json", tmp_path / ".distsyn-rendezvous-2.0.0/head.json"]
    for path in [*user_paths, *stale_paths]:
        path.parent.mkdir(exist_ok=True)
        path.write_text("{}")
    RayDriver(ParseConfig(device="cpu"), tmp_path).remove_stale_rendezvous()
    assert set(tmp_path.glob("*/*")) == set(user_paths)
    assert not stale_paths[1].parent.exists()
