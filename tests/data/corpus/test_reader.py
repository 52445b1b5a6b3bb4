import bz2
import gzip
import json
import lzma
import tarfile
import tracemalloc
from collections import deque

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from distsyn.data.corpus import paragraphs
from distsyn.data.corpus.counts import get_position
from distsyn.data.corpus.documents import TextConfig
from distsyn.data.corpus.reader import Corpus
from distsyn.errors import UserError
from distsyn.sentence import Sentence
from tests.support import generate_paragraphs, write_json_records

VALID_JSON_LINE = b'{"text": "Valid."}\n'


def read_corpus(path, **config_values):
    """Return the paragraphs and the rejections."""
    corpus = Corpus([path], TextConfig(**config_values))
    rejections = []
    corpus.on_rejected = rejections.append
    return list(corpus), rejections


def read_texts(path, **config_values):
    return [paragraph.text for paragraph in read_corpus(path, **config_values)[0]]


def write_and_read(path, content, **config_values):
    """Return each paragraph's document id, without the file name, and its text."""
    path.write_text(content)
    documents, rejections = read_corpus(path, **config_values)
    assert not rejections
    return [(document.id.removeprefix(path.name), document.text) for document in documents]


@pytest.mark.parametrize(("byte_order_mark", "newline"), [("", "\n"), ("", "\r\n"), ("\ufeff", "\n")])
def test_line_endings_and_byte_order_marks_do_not_change_offsets(tmp_path, byte_order_mark, newline):
    (tmp_path / "a.txt").write_text(byte_order_mark + "One\ntwo.\n \n  Three.\n", newline=newline)
    assert read_corpus(tmp_path) == ([("a.txt", "One\ntwo.", 0), ("a.txt", "Three.", 13)], [])


def test_layout_sets_the_meaning_of_a_line_break(tmp_path):
    long_line = "word " * 30 + "end"
    content = f"A wrapped\nparagraph.\n\nA sentence.\nAnother one.\n\nA heading\n{long_line}\n"
    lines = ["A sentence.", "Another one.", "A heading", long_line]
    path = tmp_path / "a"
    path.write_text(content)
    assert read_texts(path) == ["A wrapped\nparagraph.", *lines]
    assert read_texts(path, layout="wrapped") == content.strip().split("\n\n")
    assert read_texts(path, layout="paragraph_per_line") == ["A wrapped", "paragraph.", *lines]
    assert write_and_read(path, "One.\n\nTwo.", layout="document_per_line") == [(":1", "One."), (":3", "Two.")]


@pytest.mark.parametrize(
    ("suffix", "compress"),
    [
        ("gz", gzip.compress),
        ("bz2", bz2.compress),
        ("xz", lzma.compress),
        ("zst", lambda content: pa.compress(content, "zstd", asbytes=True)),
    ],
)
def test_json_lines_are_detected_when_compressed_archived_or_without_a_suffix(tmp_path, suffix, compress):
    directory = tmp_path / "input"
    directory.mkdir()
    (directory / f"wiki_00.{suffix}").write_bytes(compress(b'{"Text": "A."}\n\n{"text": "B."}'))
    with tarfile.open(tmp_path / "all.tar", "w") as archive:
        archive.add(directory / f"wiki_00.{suffix}", f"x/wiki_00.{suffix}")
    (directory / f"all.tar.{suffix}").write_bytes(compress((tmp_path / "all.tar").read_bytes()))
    (directory / ".DS_Store").write_bytes(b"\0")
    expected_documents = [
        (f"{prefix}wiki_00.{suffix}:{line_number}", text, 0)
        for prefix in (f"all.tar.{suffix}/x/", "")
        for line_number, text in ((1, "A."), (3, "B."))
    ]
    assert read_corpus(directory) == (expected_documents, [])


def test_globs_select_files_unless_the_path_exists(tmp_path):
    for name in ("a/1.txt", "a/b/2.txt", "a/3.md", "[4].txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    assert read_texts(tmp_path / "a/**/*.txt") == ["a/1.txt", "a/b/2.txt"]
    assert read_texts(tmp_path / "[4].txt") == ["[4].txt"]
    with pytest.raises(UserError, match="does not exist"):
        read_corpus(tmp_path / "*.pdf")


def test_excluded_files_are_not_read(tmp_path):
    for name in ("main", "dev"):
        (tmp_path / name).write_text(name)
    corpus = Corpus([tmp_path], TextConfig(), exclude=[tmp_path / "dev"])
    assert [paragraph.text for paragraph in corpus] == ["main"]
    with pytest.raises(UserError, match="contains no files besides"):
        Corpus([tmp_path], TextConfig(), exclude=[tmp_path])


def test_each_table_row_is_a_document(tmp_path):
    pq.write_table(pa.table({"n": [1, 2, 3], "body": ["A.", None, "B."]}), tmp_path / "a.parquet")
    documents, rejections = read_corpus(tmp_path / "a.parquet", field="body")
    assert documents == [("a.parquet:1", "A.", 0), ("a.parquet:3", "B.", 0)]
    assert rejections == [("a.parquet:2", 0, "no text")]
    assert write_and_read(tmp_path / "a.csv", 'id;Text\n1;"A; b."\n') == [(":2", "A; b.")]
    assert write_and_read(tmp_path / "b.csv", "text\nA, b.\n") == [(":2", "A, b.")]


@pytest.mark.parametrize(
    ("invalid_row", "reason"),
    [
        (b"2,Yes, it pours.", "3 cells under 2 columns"),
        (b'2,"Never closed.', "Close the quote"),
        (b'2,"Half" quoted.', "Close the quote"),
        (b'2,"Two\nlines",extra', "3 cells under 2 columns"),
        (b"2,caf\xe9", "not utf-8"),
        (b"2,A\0", "NUL character"),
        (b"2", "no text under 'text'"),
        (b"2," + b"A word. " * 100, "longer than text.max_document_chars"),
        (b'2,"' + b"A line.\n" * 100 + b'"', "longer than text.max_document_chars"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("row_count", [1, 100])
def test_an_invalid_csv_row_loses_only_itself(tmp_path, invalid_row, reason, row_count):
    later_rows = b"3,Later.\n" * row_count + b'4,"Last, quoted."\n'
    (tmp_path / "a.csv").write_bytes(b"id,text\n1,First.\n" + invalid_row + b"\n" + later_rows)
    documents, (rejection,) = read_corpus(tmp_path, max_document_chars=500)
    assert [document.text for document in documents] == ["First.", *["Later."] * row_count, "Last, quoted."]
    assert documents[1].id == f"a.csv:{4 + invalid_row.count(b'\n')}"
    assert rejection.id == "a.csv:3"
    assert reason in rejection.reason


def test_an_undecodable_parquet_row_loses_only_itself(tmp_path):
    texts = pa.array([b"First.", b"caf\xe9", b"Last."]).view(pa.string())
    pq.write_table(pa.table({"text": texts}), tmp_path / "a.parquet")
    documents, (rejection,) = read_corpus(tmp_path)
    assert [document.text for document in documents] == ["First.", "Last."]
    assert rejection.id == "a.parquet:2"


def test_a_cell_over_the_csv_module_limit_is_read(tmp_path):
    long_text = "The ferry left, at noon. " * 6000
    (tmp_path / "a.csv").write_text(f'id,text\n1,"{long_text}"\n2,Last.\n')
    assert "".join(read_texts(tmp_path)) == long_text + "Last."


def test_wikiextractor_markup_is_removed(tmp_path):
    body = 'AT&amp;T\n\nOne&lt;br&gt;two.&lt;ref name="a"&gt;Cited&lt;/ref&gt; If x &lt;y and z&gt; 1.\n'
    expected_paragraphs = [(":1", "AT&T"), (":1", "One"), (":1", "two. If x <y and z> 1.")]
    content = f'<doc id="1" url="u" title="AT&amp;T">\n{body}</doc>\n<doc id="2">\nNext\n</doc>\n'
    assert write_and_read(tmp_path / "wiki_00", content) == [*expected_paragraphs, (":6", "Next")]
    record = {"id": "1", "url": "https://en.wikipedia.org/wiki?curid=1", "text": body}
    assert write_and_read(tmp_path / "wiki_01", json.dumps(record)) == expected_paragraphs


def test_newswire_keeps_only_the_headline_and_the_text(tmp_path):
    content = (
        '<DOC id="AFP_1" type="story" >\n<DOCNO> 1 </DOCNO>\n<HEADLINE>\nR&AMP;D grows\n</HEADLINE>\n'
        "<DATELINE>\nPARIS\n</DATELINE>\n<TEXT>\n<P>\nIt grew\nfast.\n</P>\n<P>\nThen not.\n</P>\n</TEXT>\n</DOC>\n"
    )
    expected_paragraphs = [(":1", "R&D grows"), (":1", "It grew fast."), (":1", "Then not.")]
    assert write_and_read(tmp_path / "afp", content) == expected_paragraphs


def test_wikitext_escapes_are_removed(tmp_path):
    content = " \n = A = \n \n = = Part = = \n A 1 @,@ 000 @-@ ton <unk> . \n = B = \n"
    documents = [(document_id, text.strip()) for document_id, text in write_and_read(tmp_path / "wiki.raw", content)]
    assert documents == [(":2", "A"), (":2", "Part"), (":2", "A 1,000-ton UNK ."), (":6", "B")]


@given(st.text("ab .\n", max_size=300), st.sampled_from(["auto", "wrapped", "paragraph_per_line"]))
def test_long_documents_are_split_into_bounded_paragraphs_without_loss(text, layout):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(paragraphs, "CHUNK_CHARS", 16)
        documents = list(paragraphs.split_paragraphs("a", [text[:7], text[7:]], layout, "utf-8"))
    assert "".join("".join(document.text for document in documents).split()) == "".join(text.split())
    assert all(len(document.text) <= 16 and text.startswith(document.text, document.offset) for document in documents)


def test_an_invalid_byte_loses_one_paragraph_and_a_long_token_only_itself(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"Tea.\n\ncaf\xe9 au\nlait\n\nSee " + b"x" * 40_500 + b" here.")
    documents, rejections = read_corpus(tmp_path)
    texts_and_offsets = [(document.text.strip(), document.offset) for document in documents]
    assert texts_and_offsets == [("Tea.", 0), ("See", 20), ("here.", 40_525)]
    offsets_and_reasons = [(rejection.offset, rejection.reason[:12]) for rejection in rejections]
    assert offsets_and_reasons == [(6, "not utf-8 te"), (24, "a token of m")]
    assert read_texts(tmp_path, encoding="cp1252")[1] == "café au\nlait"


@pytest.mark.parametrize(
    ("name", "content", "document_id", "reason"),
    [
        ("a.jsonl", b'{"text": \n' + VALID_JSON_LINE, "a.jsonl:1", "not valid JSON"),
        ("a.jsonl", VALID_JSON_LINE + b'{"text": ' + b"[" * 4000, "a.jsonl:2", "JSON"),
        ("a.jsonl", VALID_JSON_LINE + b'{"text": ' + b"9" * 4400 + b"}", "a.jsonl:2", "too many digits"),
        ("a.jsonl", VALID_JSON_LINE + b'{"body": "A."}', "a.jsonl:2", "set text.field to one of: body"),
        ("a.jsonl", VALID_JSON_LINE + b'{"text": "caf\xe9"}', "a.jsonl:2", "not utf-8"),
        ("a.jsonl", VALID_JSON_LINE + b'{"text": "\\ud800"}', "a.jsonl:2", "not utf-8"),
        ("a.jsonl", b'{"text": "' + b"a " * 50_000 + b'"}\n' + VALID_JSON_LINE, "a.jsonl:1", "longer than"),
        ("a.sgml", b"<doc>\nTruncated\n<doc>\nValid.\n</doc>", "a.sgml:1", "outside <doc>"),
        ("a.txt", "Text.".encode("utf-16"), "a.txt", "not utf-8"),
        ("a.txt", b"<!DOCTYPE html>\n<p>Text.</p>", "a.txt", "HTML"),
        ("a.txt", b'[{"text": "A."}]', "a.txt", "JSON array"),
        ("a.conll", b"Paris\tB-LOC\nsleeps\tO\n", "a.conll", "CoNLL format"),
        ("a.txt.gz", gzip.compress(b"Some text." * 99)[:-9], "a.txt.gz", "Cannot read"),
        ("a.txt.zst", b"Plain text.", "a.txt.zst", "Cannot read"),
        ("a.zip", b"PK", "a.zip", "Cannot read"),
        ("a.parquet", b"PAR1", "a.parquet", "Cannot read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unusable_input_is_rejected_with_its_location_and_cause(tmp_path, name, content, document_id, reason):
    (tmp_path / name).write_bytes(content)
    (tmp_path / "z.txt").write_text("Valid.")
    documents, (rejection,) = read_corpus(tmp_path, max_document_chars=5000)
    is_whole_file_rejected = document_id == name
    assert [document.text for document in documents] == ["Valid."] * (1 if is_whole_file_rejected else 2)
    assert rejection.id == document_id
    assert reason in rejection.reason


def test_a_damaged_archive_member_loses_only_itself(tmp_path):
    for name, content in {"a.zip": "PK", "b.txt.gz": "Not compressed.", "c.txt": "Valid."}.items():
        (tmp_path / name).write_text(content)
        with tarfile.open(tmp_path / "all.tar", "a") as archive:
            archive.add(tmp_path / name, f"x/{name}")
    documents, rejections = read_corpus(tmp_path / "all.tar")
    assert [document.text for document in documents] == ["Valid."]
    assert [rejection.id for rejection in rejections] == ["all.tar/x/a.zip", "all.tar/x/b.txt.gz"]


def test_the_rejection_limit_applies_to_records_and_to_bytes(tmp_path):
    def validate_corpus(path):
        corpus = Corpus([path], TextConfig())
        deque(corpus, maxlen=0)
        corpus.validate_rejection_rate()

    valid_records = [{"text": "A."}] * 95
    validate_corpus(write_json_records(tmp_path / "a.jsonl", valid_records + [{}] * 5 + [{"text": ""}] * 50))
    with pytest.raises(UserError, match=r"5.9% of the input cannot be used.*first of 6 rejections is a.jsonl:96"):
        validate_corpus(write_json_records(tmp_path / "a.jsonl", valid_records + [{}] * 6))
    with pytest.raises(UserError, match="first of 1,000 rejections"):  # Reading stops early.
        validate_corpus(write_json_records(tmp_path / "a.jsonl", [{}] * 5000))
    write_json_records(tmp_path / "a.jsonl", valid_records)
    (tmp_path / "b.txt").write_text("Text. " * 100, encoding="utf-16")
    with pytest.raises(UserError, match=r"b\.txt: not utf-8"):
        validate_corpus(tmp_path)


def test_sampling_is_deterministic_and_nested(tmp_path):
    write_json_records(tmp_path / "a.jsonl", [{"text": "A."}] * 2000)
    samples = [set(Corpus([tmp_path], TextConfig(), fraction)) for fraction in (0.1, 0.1, 0.5)]
    assert samples[0] == samples[1] < samples[2]
    assert 150 < len(samples[0]) < 250


@pytest.mark.parametrize(
    ("name", "header", "template"),
    [("a.txt", "", "{} "), ("a.jsonl", "", '{{"text": "{}"}}\n'), ("a.csv", "id,text\n", '1,"{}"\n')],
)
def test_peak_memory_does_not_grow_with_the_file(tmp_path, name, header, template):
    block = "".join(map(template.format, generate_paragraphs(600)))
    peak_bytes = []
    for copy_count in (1, 1, 8):  # The first pass warms up the caches.
        (tmp_path / name).write_text(header + block * copy_count)
        tracemalloc.start()
        deque(Corpus([tmp_path], TextConfig()), maxlen=0)
        peak_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peak_bytes[2] < 1.2 * peak_bytes[1]


@pytest.mark.parametrize(
    ("path", "document_count", "rejection_count"),
    [
        pytest.param("text/holmes-novels.tar.gz", 40, 2, marks=pytest.mark.slow),
        ("text/wikiextractor-doc", 5384, 0),
        ("text/wikiextractor-json", 35, 0),
        ("text/web", 1000, 0),
        ("ud-ewt/en_ewt-ud-test.conllu.gz", 316, 0),
    ],
)
def test_real_corpora_have_their_documents_and_no_markup(real_data, path, document_count, rejection_count):
    items, rejections = read_corpus(real_data / "data" / path)
    document_ids = {get_position(item)[0] for item in items}
    assert (len(document_ids), len(rejections)) == (document_count, rejection_count)
    if "wiki" in path:
        assert not [
            item for item in items for markup in ("<doc", "&amp;", "&lt;", "<br", "<ref") if markup in item.text
        ]
    assert all(isinstance(item, Sentence) == ("ewt" in path) for item in items)
