"""Formats are detected by content, and unsupported ones are named."""

import gzip
import io
import pickle
import random
import sqlite3

import numpy as np
import pytest

from distsyn.data.corpus.documents import TextConfig
from distsyn.data.corpus.reader import Corpus
from distsyn.data.datasets.conllu import read_entries
from distsyn.data.datasets.word_vectors import read_vectors
from distsyn.data.io.formats import FileFormat, detect_format
from distsyn.data.io.readers import read_records
from distsyn.data.io.sources import read_sources
from distsyn.errors import UserError

CONLLU_ROW = "1\tGo\tgo\tVERB\t_\t_\t0\troot\t_\t_\n\n"


def serialize_database():
    database = sqlite3.connect(":memory:")
    database.execute("create table notes (text)")
    content = database.serialize()
    database.close()
    return content


def serialize_array():
    buffer = io.BytesIO()
    np.save(buffer, np.ones(3))
    return buffer.getvalue()


UNSUPPORTED_CONTENTS = {
    "WARC": b"WARC/1.0\r\nWARC-Type: response\r\n\r\nHTTP/1.1 200 OK\r\n\r\n<p>The river rose.</p>",
    "WET": gzip.compress(b"WARC/1.0\nWARC-Type: warcinfo\n\nWARC/1.0\nWARC-Type: conversion\n\nThe river rose."),
    "RTF": rb"{\rtf1\ansi The river rose.\par}",
    "PDF": b"%PDF-1.4\n1 0 obj\n(The river rose.)",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
    "legacy Microsoft Office": b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(16),
    "SQLite": serialize_database(),
    "pickle": pickle.dumps(["The river rose."]),
    "NumPy": serialize_array(),
    "word2vec": b"1 4\nthe " + np.ones(4, np.float32).tobytes(),
    "7z": b"7z\xbc\xaf\x27\x1c\x00\x04",
    "PNG|Portable Network": b"\x89PNG\r\n\x1a\n\x00\x00\x00\rIHDR" + bytes(64),
    "binary file": random.Random(0).randbytes(500),
    "Word": {"[Content_Types].xml": b"<a/>", "word/document.xml": b"<a/>"},
    "Excel": {"[Content_Types].xml": b"<a/>", "xl/workbook.xml": b"<a/>"},
    "OpenDocument": {"mimetype": b"application/vnd.oasis.opendocument.text", "content.xml": b"<a/>"},
    "EPUB": {"mimetype": b"application/epub+zip", "META-INF/container.xml": b"<a/>"},
}


@pytest.mark.parametrize("format_name", UNSUPPORTED_CONTENTS)
def test_every_reader_names_an_unsupported_format(tmp_path, build_archive, format_name):
    content = UNSUPPORTED_CONTENTS[format_name]
    content = build_archive("zip", content) if isinstance(content, dict) else content
    path = tmp_path / "data.txt"
    path.write_bytes(content)
    for read in (lambda source: read_records(source, "text"), read_entries, lambda _: read_vectors(path, {"the"})):
        with pytest.raises(UserError, match=f"data.txt is .*({format_name}).*, which distsyn does not read"):
            [list(read(source)) for source in read_sources(path)]

    if format_name in ("WARC", "WET"):  # A corpus can be a web archive.
        return
    (tmp_path / "corpus.tar").write_bytes(build_archive("tar", {"a": content, "b": b"Valid."}))
    corpus = Corpus([tmp_path / "corpus.tar"], TextConfig())
    assert [paragraph.text for paragraph in corpus] == ["Valid."]
    assert corpus.counts.first_rejected.id == "corpus.tar/a"
    assert any(name in corpus.counts.first_rejected.reason for name in format_name.split("|"))


@pytest.mark.parametrize("name", ["a.zip", "a.parquet", "a.jsonl.gz"])
def test_a_git_lfs_pointer_is_named_whatever_its_suffix(tmp_path, name):
    (tmp_path / name).write_bytes(UNSUPPORTED_CONTENTS["Git LFS pointer"])
    with pytest.raises(UserError, match="git lfs pull"):
        [detect_format(source) for source in read_sources(tmp_path)]


@pytest.mark.parametrize(
    ("name", "content", "expected_format"),
    [
        ("a", '{"text": "A."}\n', FileFormat.JSON_LINES),
        ("a", 'xt": "A."}\n{"text": "B."}\n{"text": "C."}\n', FileFormat.JSON_LINES),
        ("a.json", '{"text": "A\n{"text": "B."}\n', FileFormat.JSON_LINES),
        ("a.json", '[1]\n{"text": "B."}\n', FileFormat.JSON_LINES),
        ("a.txt", '[\n {"text": "A."}]', FileFormat.JSON),
        ("a.jsonl", '{\n "text": "A."\n}\n', FileFormat.JSON),
        ("a.json", '{"data": [\n{"text": "A."},\n{"text": "B."}\n]}', FileFormat.JSON),
        ("a.txt", "A title\n\nID\tText\n1\tA.\n", FileFormat.TABLE),
        ("a.txt", "# A comment\n" + CONLLU_ROW, FileFormat.CONLLU),
        ("a.txt", "A title\n" + CONLLU_ROW * 2, FileFormat.CONLLU),
        ("a.txt", "0\tGo\t3.0\tV\t0\troot\tgo\n", FileFormat.CONLL),
        ("a.html", "<div>A.</div>", FileFormat.MARKUP),
        ("a.txt", "It mixes sound, text, and images.\nNobody likes it.\nIt is slow.\n", FileFormat.TEXT),
        ("a.txt", "Text\nA heading, and a paragraph.\n", FileFormat.TEXT),
        *(
            ("a.txt", f"{first_word} starts this sentence.", FileFormat.TEXT)
            for first_word in ("PAR1", "ID3", "BM", "MZ", "BZh", "PK", "WARC", "ORC", "{{Infobox}}", "[1]", "0")
        ),
    ],
)
def test_text_formats_are_detected_by_content(tmp_path, name, content, expected_format):
    (tmp_path / name).write_text(content)
    assert [detect_format(source, "text") for source in read_sources(tmp_path)] == [expected_format]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-32"])
def test_wide_text_is_reported_as_an_encoding_and_not_as_binary(tmp_path, encoding):
    (tmp_path / "a.txt").write_text("Some text.", encoding=encoding)
    with pytest.raises(UserError, match="is not UTF-8, but UTF-16 or UTF-32"):
        [detect_format(source) for source in read_sources(tmp_path)]
    assert [paragraph.text for paragraph in Corpus([tmp_path], TextConfig(encoding=encoding))] == ["Some text."]
