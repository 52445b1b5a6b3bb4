"""Reading a corpus in units gives what reading it whole gives, wherever the units end."""

import gzip
import json
import pickle
import random
import shutil
import tarfile
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from distsyn.data.corpus import paragraphs, plan, segments
from distsyn.data.corpus.counts import ReadCounts
from distsyn.data.corpus.documents import TextConfig
from distsyn.data.corpus.reader import Corpus
from distsyn.data.corpus.units import ByteRange
from distsyn.distributed.workers.retries import call_function
from distsyn.distributed.workers.units import CorpusUnits
from parsing_workers.pool import InProcessPool
from tests.support import generate_paragraphs

TOKENS = [
    b"word",
    b"end.",
    b" ",
    b" ",
    b" ",
    "é€😀".encode(),
    "中文。".encode(),
    b"\xef\xbb\xbf",
    b"\xe2\x82",
    b"x" * 90,
]
LINE_ENDS = [b"\n", b"\n", b"\r\n", b"\n\n", b"\r\n\r\n", b"\n \n\n", b"\r"]
TREEBANK_SENTENCE = "1-2 Don't _ _ _ _ _ _ _ _\n1 Do do AUX _ _ 0 root _ _\n2 n't not PART _ _ 1 advmod _ _\n\n"


def generate_text(generator, line_count):
    line_ends = generator.sample(LINE_ENDS, generator.randint(1, len(LINE_ENDS)))
    lines = [b"".join(generator.choices(TOKENS, k=generator.choice([0, 3, 10, 150]))) for _ in range(line_count)]
    return (
        generator.choice([b"", b"\xef\xbb\xbf"])
        + b"Title\n"
        + b"".join(line + generator.choice(line_ends) for line in lines)
    )


def generate_json_lines(generator, line_count):
    lines = [b'{"text": "First."}\n']
    for index in range(line_count):
        text = generate_text(generator, generator.randint(0, 2)).decode(errors="ignore")
        line = json.dumps({"id": index, "text": text}, ensure_ascii=False).encode()
        lines += [generator.choice([line, line, line, line[:9], b"", b'{"text": ""}']), generator.choice(LINE_ENDS)]
    return b"".join(lines[: generator.choice([-1, None])])


def create_read_job(unit):
    content = yield from call_function(pickle.loads(pickle.dumps(unit)).read_content, "Reading")
    return unit, content


def read_units(corpus, unit_chars, work_directory, **options):
    return list(CorpusUnits(corpus, unit_chars, work_directory).run_jobs(InProcessPool(), create_read_job, **options))


def assert_units_match_whole_corpus(corpus, unit_chars, work_directory):
    expected_rejections = []
    corpus.on_rejected = expected_rejections.append
    expected_texts = list(corpus)
    results = read_units(corpus, unit_chars, work_directory)
    counts = ReadCounts()
    for _, content in results:
        counts.add_counts(content.counts)
    assert [text for _, content in results for text in content.texts] == expected_texts
    assert [rejection for _, content in results for rejection in content.rejections] == expected_rejections
    assert counts == corpus.counts
    assert [unit.unit_index for unit, _ in results] == list(range(len(results)))
    return [unit for unit, _ in results]


@pytest.fixture(autouse=True)
def skip_fsync(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.txt.gz", "a.jsonl.gz"])
def test_units_match_the_whole_file_at_arbitrary_boundaries(tmp_path, monkeypatch, name, seed):
    generator = random.Random(seed)
    block_bytes = generator.randint(5, 400)
    monkeypatch.setattr(segments, "BLOCK_BYTES", block_bytes)
    monkeypatch.setattr(paragraphs, "CHUNK_CHARS", generator.choice([50, 300, 20_000]))
    monkeypatch.setattr(plan, "UNITS_PER_SCAN", generator.randint(1, 4))
    content = generate_json_lines(generator, 25) if "jsonl" in name else generate_text(generator, 25)
    (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    layout = generator.choice(["auto", "wrapped", "paragraph_per_line", "document_per_line"])
    config = TextConfig(layout=layout, max_document_chars=generator.choice([200, 10**6]))
    corpus = Corpus([tmp_path / name], config, generator.choice([1, 1, 0.8]), max_rejected=1)
    assert_units_match_whole_corpus(corpus, generator.randint(block_bytes, 3 * block_bytes), tmp_path / "work")


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_segments_do_not_change_paragraphs_that_blank_lines_separate(tmp_path, line_end):
    (tmp_path / "a.txt").write_text("\n\n".join(generate_paragraphs(3000)), newline=line_end)
    corpus = Corpus([tmp_path / "a.txt"], TextConfig())
    units = assert_units_match_whole_corpus(corpus, 70_000, tmp_path / "work")
    assert len(units) > 3
    assert all(isinstance(unit.source, ByteRange) for unit in units)
    assert sum(unit.input_bytes for unit in units) == corpus.total_bytes
    segmented_texts = list(corpus)
    corpus.options = corpus.options._replace(is_segmented=False)
    assert list(corpus) == segmented_texts


def test_last_block_of_a_file_does_not_split_its_paragraph(tmp_path):
    paragraph = "word " * 199 + "end."
    paragraph_count = segments.BLOCK_BYTES // (len(paragraph) + 2) + 1
    (tmp_path / "a.txt").write_text("\n\n".join([paragraph] * paragraph_count))
    assert [text.text for text in Corpus([tmp_path / "a.txt"], TextConfig())] == [paragraph] * paragraph_count


@pytest.mark.parametrize("unit_chars", [30, 100, 1000])
def test_units_match_a_corpus_of_mixed_formats(tmp_path, monkeypatch, unit_chars):
    monkeypatch.setattr(segments, "BLOCK_BYTES", 64)
    directory = tmp_path / "corpus"
    directory.mkdir()
    texts = generate_paragraphs(40)
    pq.write_table(pa.table({"text": [*texts, None]}), directory / "a.parquet", row_group_size=7)
    (directory / "b.csv").write_text("id,text\n" + "".join(f"{index},{text}\n" for index, text in enumerate(texts)))
    (directory / "c.conllu").write_text(TREEBANK_SENTENCE.replace(" ", "\t") * 20)
    (directory / "d.pdf").write_bytes(b"%PDF-1.4" + bytes(5000))
    (directory / "e.txt").write_text(" \n" * 2000)
    (directory / "f.txt").write_text("\n\n".join(texts))
    with (
        tarfile.open(directory / "g.tar", "w") as tar_archive,
        zipfile.ZipFile(directory / "g.zip", "w") as zip_archive,
    ):
        for member_name in ("f.txt", "repacked.txt"):  # The first is also beside the archives.
            tar_archive.add(directory / "f.txt", member_name)
            zip_archive.write(directory / "f.txt", member_name)
    for index in range(30):
        (directory / f"small-{index}.txt").write_text(texts[index][:40])
    corpus = Corpus([directory], TextConfig(), max_rejected=1)
    assert_units_match_whole_corpus(corpus, unit_chars, tmp_path / "work")


def test_truncated_compressed_file_keeps_whole_records_and_is_rejected_once(tmp_path):
    texts = generate_paragraphs(3000)
    compressed = gzip.compress("".join(json.dumps({"text": text}) + "\n" for text in texts).encode())
    (tmp_path / "a.jsonl.gz").write_bytes(compressed[: len(compressed) * 3 // 4])
    results = read_units(Corpus([tmp_path / "a.jsonl.gz"], TextConfig()), 70_000, tmp_path / "work")
    actual_texts = [text.text for _, content in results for text in content.texts]
    assert len(actual_texts) > len(texts) // 2
    assert actual_texts == texts[: len(actual_texts)]
    assert [rejection.id for _, content in results for rejection in content.rejections] == ["a.jsonl.gz"]


@pytest.mark.parametrize("is_spool_kept", [True, False])
def test_only_unfinished_units_of_a_stream_are_run_again(tmp_path, is_spool_kept):
    path = tmp_path / "a.txt.gz"
    path.write_bytes(gzip.compress("\n\n".join(generate_paragraphs(3000)).encode()))
    corpus = Corpus([path], TextConfig())
    results = read_units(corpus, 70_000, tmp_path / "work", keep_spool=is_spool_kept)
    if is_spool_kept:
        shutil.move(path, tmp_path / "moved")  # Reading the input again would fail.
    assert read_units(corpus, 70_000, tmp_path / "work", is_finished=lambda index: index != 2) == [results[2]]
    assert not list((tmp_path / "work").rglob("*.zst"))
