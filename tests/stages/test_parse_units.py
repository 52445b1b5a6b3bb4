"""What `distsyn parse` reads and writes. Its jobs run in this process; test_parse.py runs them on Ray."""

import gzip
import json
import os
import random
import shutil
from itertools import count

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import distsyn
from distsyn.data.corpus import duplicates, segments
from distsyn.data.corpus.documents import TextConfig
from distsyn.data.corpus.reader import Corpus, batch_by_characters
from distsyn.distributed.workers.driver import RayDriver
from distsyn.parsers.shard_worker import ShardWorker
from distsyn.sentence import Sentence
from distsyn.storage import fingerprints
from distsyn.storage.formats.shards import REQUIRED_COLUMNS, read_shard, write_shard
from parsing_workers.pool import InProcessPool
from tests.support import RuleConfig, RuleParser, generate_paragraphs, read_json_records, run_cli, write_json_records


class LocalPool(InProcessPool):
    def start_actors(self, count):
        pass


def tokenize_with_offsets(parser, documents):
    return [[Sentence([text.text], [text.offset], [text.offset + len(text.text)])] for text in documents]


class Killed(BaseException):
    pass


@pytest.fixture(autouse=True)
def run_jobs_in_process(monkeypatch, tmp_path):
    monkeypatch.setattr(RayDriver, "create_pool", lambda driver, factory: LocalPool(factory("cpu")))
    monkeypatch.setattr(segments, "BLOCK_BYTES", 500)
    monkeypatch.setattr(fingerprints, "TIMESTAMP_RESOLUTION_SECONDS", 0)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    monkeypatch.setattr(RuleParser, "tokenize", tokenize_with_offsets)
    monkeypatch.chdir(tmp_path)


def run_parse(input_path, output_directory, *overrides):
    settings = ["parser.kind=rule", "parser.check_language=false", "device=cpu", "shard_chars=1000"]
    return run_cli("parse", input_path, *settings, *overrides, "--out", output_directory)


def read_outputs(directory):
    return {path.name: path.read_bytes() for path in directory.glob("[!.]*")}


def read_rows(directory):
    return pq.read_table(sorted(directory.glob("*.parquet"))).to_pylist()


def generate_document(seed, word_count=200):
    generator = random.Random(seed)
    return " ".join(f"w{generator.randrange(10**6)}" for _ in range(word_count))


@pytest.mark.slow
def test_parse_killed_before_any_write_resumes_to_identical_files(tmp_path, monkeypatch):
    (tmp_path / "corpus").mkdir()
    text = "\n\n".join(generate_paragraphs(18))
    (tmp_path / "corpus/a.txt").write_text(text)
    (tmp_path / "corpus/b.txt.gz").write_bytes(gzip.compress(f"{text} More.".encode()))
    (tmp_path / "corpus/c.csv").write_text("id,text\n1,One.\n2,One.\n3,\n")
    assert run_parse("corpus", "expected", "deduplicate=exact") == 0
    replace_file = os.replace
    for write_count in count():
        counter = count()

        def replace_or_die(source, target, counter=counter, write_count=write_count):
            if next(counter) >= write_count:
                raise Killed
            replace_file(source, target)

        shutil.rmtree("actual", ignore_errors=True)
        with monkeypatch.context() as patch:
            patch.setattr(os, "replace", replace_or_die)
            try:
                run_parse("corpus", "actual", "deduplicate=exact")
                break
            except Killed:
                pass
        assert run_parse("corpus", "actual", "deduplicate=exact") == 0
        assert read_outputs(tmp_path / "actual") == read_outputs(tmp_path / "expected")
        assert not list((tmp_path / "actual").rglob("*.zst"))
    assert write_count > 15


def test_resuming_reads_only_the_missing_shards_input(tmp_path, monkeypatch):
    path = tmp_path / "a.txt"
    path.write_text("\n\n".join(generate_paragraphs(300)))
    assert run_parse(path, "shards") == 0
    expected_outputs = read_outputs(tmp_path / "shards")
    (tmp_path / "shards/000020.parquet").unlink()
    scanned_blocks = []
    find_boundary = segments.find_boundary
    monkeypatch.setattr(segments, "find_boundary", lambda *args: scanned_blocks.append(args) or find_boundary(*args))
    monkeypatch.delattr(fingerprints, "_READ_BYTES")  # Hashing would now fail.
    assert run_parse(path, "shards") == 0
    assert 1 <= len(scanned_blocks) <= 3
    assert read_outputs(tmp_path / "shards") == expected_outputs


def test_resuming_accepts_a_touched_file_and_refuses_a_changed_one(tmp_path, capsys):
    path = tmp_path / "a.txt"
    path.write_text("\n\n".join(generate_paragraphs(30)))
    assert run_parse(path, "shards") == 0
    path.touch()
    assert run_parse(path, "shards") == 0
    (tmp_path / "shards/000001.parquet").unlink()
    status = path.stat()
    path.write_text(path.read_text().swapcase())
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert run_parse(path, "shards") == 2
    assert "inputs: " in capsys.readouterr().err


def test_input_that_changes_during_the_parse_is_reported(tmp_path, monkeypatch, capsys):
    path = tmp_path / "a.txt"
    path.write_text("One.")
    monkeypatch.setattr(RuleParser, "calibrate_backend", lambda *_: {"size": path.write_text("Two words.")})
    assert run_parse(path, "shards") == 2
    assert "The input changed while it was parsed" in capsys.readouterr().err


def test_mostly_rejected_start_stops_the_parse_early(tmp_path, capsys):
    (tmp_path / "a.jsonl").write_text('{"text": "Valid."}\n' + "{broken\n" * 2000 + '{"text": "Valid."}\n' * 5000)
    assert run_parse("a.jsonl", "shards") == 2
    assert "a.jsonl:2: not valid JSON" in capsys.readouterr().err
    assert len(list(tmp_path.glob("shards/*.parquet"))) < 12


@pytest.mark.parametrize("change", ["none", "lost text", "repeated text", "deduplicate"])
def test_unfinished_directory_of_release_0_1_0_resumes_unless_its_boundaries_moved(tmp_path, change, capsys):
    (tmp_path / "corpus").mkdir()
    (tmp_path / "corpus/a.txt").write_text("\n\n".join(generate_paragraphs(30)))
    (tmp_path / "corpus/b.jsonl").write_text('{"id": 7, "text": "One."}\n{broken\n')
    assert run_parse("corpus", "new") == 0
    manifest = json.loads((tmp_path / "new/manifest.json").read_text())
    identity = {key: value for key, value in manifest["identity"].items() if key not in ("deduplicate", "metadata")}
    old_directory = tmp_path / "old"
    old_directory.mkdir()
    old_manifest = {
        "format": "shards",
        "format_version": 1,
        "complete": False,
        "identity": identity,
        "parser_check": {},
    }
    (old_directory / "manifest.json").write_text(json.dumps(old_manifest))
    worker = ShardWorker(RuleConfig(check_language=False), False, "cpu")
    batches = list(batch_by_characters(Corpus([tmp_path / "corpus"], TextConfig()), 1000))
    batches[0] = {"lost text": batches[0][1:], "repeated text": batches[0] + batches[1]}.get(change, batches[0])
    old_paths = [old_directory / f"{index:06d}.parquet" for index in (0, 2, len(batches) - 1)]
    for path in old_paths:
        worker.parse_to_shard(batches[int(path.stem)], {}, path)
        write_shard(path, read_shard(path), optional_columns={})
    old_times = [path.stat().st_mtime_ns for path in old_paths]

    exit_code = run_parse("corpus", "old", *(["deduplicate=near"] if change == "deduplicate" else []))
    assert [path.stat().st_mtime_ns for path in old_paths] == old_times
    if change != "none":
        assert exit_code == 2
        assert ("none -> near" if change == "deduplicate" else "does not contain the text") in capsys.readouterr().err
        return
    assert list(distsyn.read_shards("old")) == list(distsyn.read_shards("new"))
    assert read_outputs(old_directory)["rejected.jsonl"] == read_outputs(tmp_path / "new")["rejected.jsonl"]
    assert json.loads((old_directory / "manifest.json").read_text())["documents"] == manifest["documents"]
    assert all(pq.read_schema(path).names == REQUIRED_COLUMNS for path in old_directory.glob("*.parquet"))


def test_record_ids_and_metadata_reach_every_sentence(tmp_path, capsys):
    (tmp_path / "corpus").mkdir()
    long_text = "\n\n".join(generate_paragraphs(20))  # It spans several shards.
    pq.write_table(pa.table({"ID": [7], "text": [long_text], "Year": [1999]}), tmp_path / "corpus/a.parquet")
    write_json_records(tmp_path / "corpus/b.jsonl", [{"id": "x", "text": "One.", "tags": ["a"]}, {"text": "Two."}])
    (tmp_path / "corpus/c.txt").write_text('<doc id="12" year="A &amp; B">\nThree.\n</doc>\n')
    (tmp_path / "corpus/d.txt").write_text("Four.")
    assert run_parse("corpus", "shards", "metadata=[year,tags,yaer]") == 0
    rows = read_rows(tmp_path / "shards")
    assert {(row["doc_id"], row["record_id"], *row["metadata"].values()) for row in rows} == {
        ("a.parquet:1", "7", "1999", None, None),
        ("b.jsonl:1", "x", None, '["a"]', None),
        ("b.jsonl:2", None, None, None, None),
        ("c.txt:1", "12", "A & B", None, None),
        ("d.txt", None, None, None, None),
    }
    assert capsys.readouterr().err.count("No record has a value for") == 1


@pytest.mark.parametrize("shard_chars", [400, 100_000])
@pytest.mark.parametrize("kind", ["exact", "near"])
def test_later_copies_are_removed_wherever_the_shards_end(tmp_path, monkeypatch, kind, shard_chars):
    monkeypatch.setattr(duplicates, "PARTITION_DOCUMENTS", 7)
    (tmp_path / "corpus").mkdir()
    first = generate_document(0)
    chinese = "".join(random.Random(0).choices([chr(code) for code in range(0x4E00, 0x5000)], k=300))
    half_shared = " ".join(first.split()[:120]) + " " + generate_document(1, 80)
    book = "\n\n".join(generate_document(seed, 40) for seed in range(10, 20))
    texts = [first, half_shared, first, f"{first.upper()} Edited.", chinese, f"{chinese}了", "Hi.", "Ho.", "Hi."]
    write_json_records(tmp_path / "corpus/a.jsonl", [{"text": text} for text in [*texts, book]])
    (tmp_path / "corpus/b.txt").write_text(book)
    (tmp_path / "corpus/c.txt").write_text(f"{book}\n\nThe end.")
    assert run_parse("corpus", "shards", f"deduplicate={kind}", f"shard_chars={shard_chars}", "max_rejected=0") == 0

    expected = {"a.jsonl:3": "a.jsonl:1", "a.jsonl:9": "a.jsonl:7", "b.txt": "a.jsonl:10"}
    if kind == "near":
        expected |= {"a.jsonl:4": "a.jsonl:1", "a.jsonl:6": "a.jsonl:5", "c.txt": "a.jsonl:10"}
    rejections = read_json_records(tmp_path / "shards/rejected.jsonl")
    assert sorted((record["doc_id"], record["reason"]) for record in rejections) == sorted(
        (doc_id, f"a duplicate of {original_id}") for doc_id, original_id in expected.items()
    )
    all_ids = {*(f"a.jsonl:{line_number}" for line_number in range(1, 11)), "b.txt", "c.txt"}
    assert {row["doc_id"] for row in read_rows(tmp_path / "shards")} == all_ids - expected.keys()
    manifest = json.loads((tmp_path / "shards/manifest.json").read_text())
    assert manifest["duplicates"] == manifest["rejected_documents"] == len(expected)
