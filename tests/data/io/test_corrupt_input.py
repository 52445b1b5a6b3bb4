"""On seeded random corruption and on input past its limits, every reader returns a result or raises `UserError`."""

import gzip
import io
import json
import random
import re
import subprocess
import sys
import tarfile
import zipfile
from collections.abc import Callable
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from distsyn import tasks
from distsyn.config.recipes import load_config
from distsyn.data.corpus.documents import TextConfig
from distsyn.data.corpus.reader import Corpus
from distsyn.data.datasets.word_vectors import read_vectors
from distsyn.errors import UserError
from distsyn.pipeline.plan import build_plan
from distsyn.stages.finetune.config import FinetuneConfig
from distsyn.tasks.base import load_examples

MUTATION_COUNT = 100
INSERTED_TOKENS = [
    *(bytes([byte]) for byte in b"\0\xff\"',;\t\n\r _-.{}[]<>&#:*$|0"),
    *(b"null", b"true", b"[]", b"{}", b"[[1]]", b'{"a": 1}', b'""', b"-1", b"1e999", b"NaN", b"9" * 5000, b"[" * 5000),
    *(b'"\\ud800"', b"\\u0000", "\u00b2".encode(), "\u0663".encode(), "\u2028".encode(), "\ufeff".encode()),
]


class ReaderCase(NamedTuple):
    read: Callable
    valid_content: bytes


def encode_json_lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def encode_parquet(*records):
    buffer = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(list(records)), buffer)
    return buffer.getvalue()


def encode_arrow(*records):
    buffer = io.BytesIO()
    table = pa.Table.from_pylist(list(records))
    with pa.ipc.new_stream(buffer, table.schema) as writer:
        writer.write_table(table)
    return buffer.getvalue()


def encode_zip(member_name, content):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(zipfile.ZipInfo(member_name), content, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def encode_tar(member_name, content):
    member = tarfile.TarInfo(member_name)
    member.size = len(content)
    return (member.tobuf() + content).ljust(4 * tarfile.BLOCKSIZE, b"\0")


def build_task_reader(config):
    return lambda path: load_examples(config.build(), path, "train")


def read_corpus(path):
    return list(Corpus([path], TextConfig()))


read_classification = build_task_reader(tasks.ClassificationConfig())
read_relations = build_task_reader(tasks.RelationConfig())
read_blinded_relations = build_task_reader(tasks.RelationConfig(blind="drug"))
read_events = build_task_reader(tasks.FactualityConfig())
read_questions = build_task_reader(tasks.CompletionConfig())

TREE = {"words": ["cats", "purr"], "heads": [2, 0], "relations": ["nsubj", "root"]}
RECORD = {"id": 1, "text": "cats purr", "label": "a"}
QUESTION = {"id": 1, "question": "He ___ it.", "options": ["did", "do"], "answer": "A"}
PASSAGE = {"article": "He _ it. We _.", "options": [["a", "b"]] * 2, "answers": ["A", "B"], "source": "x"}
CONLLU = (
    b"# newdoc\n1-2\tIt's\t_\t_\t_\t_\t_\t_\t_\t_\n"
    b"1\tIt\tit\tPRON\t_\t_\t2\tnsubj\t_\t_\n2\t's\tbe\tAUX\t_\t_\t0\troot\t_\t_\n\n"
)
PROPOSITIONS = b"1\tcats\t_\t_\t_\t_\t2\tnsubj\t_\t_\t_\tA0\n2\tgo\t_\t_\t_\t_\t0\troot\t_\t_\tgo.01\tV\n\n"
DDI = b"""<?xml version="1.0" encoding="UTF-8"?><document id="d"><sentence id="s" text="Ab and cd">
<entity id="a" charOffset="0-1"/><entity id="b" charOffset="7-8"/><pair id="p" e1="a" e2="b" ddi="true" type="int"/>
</sentence></document>"""
READER_CASES = {
    "texts.jsonl": ReaderCase(read_classification, encode_json_lines(RECORD | TREE, RECORD)),
    "texts.json": ReaderCase(read_classification, json.dumps({"data": [RECORD, RECORD]}, indent=1).encode()),
    "texts.csv": ReaderCase(read_classification, b'id,text,label\n1,"cats, dogs",a\n2,birds,b\n'),
    "texts.parquet": ReaderCase(read_classification, encode_parquet(RECORD, RECORD)),
    "texts.arrow": ReaderCase(read_classification, encode_arrow(RECORD, RECORD)),
    "texts.jsonl.gz": ReaderCase(read_classification, gzip.compress(encode_json_lines(RECORD), mtime=0)),
    "texts.zip": ReaderCase(read_classification, encode_zip("a.jsonl", encode_json_lines(RECORD))),
    "texts.tar": ReaderCase(read_classification, encode_tar("a.jsonl", encode_json_lines(RECORD))),
    "pairs.tsv": ReaderCase(
        build_task_reader(tasks.NLIConfig()),
        b'index\tsentence1\tsentence2\tlabel\n0\t"It\nrains."\tIt is wet.\tentailment\n',
    ),
    "relations.jsonl": ReaderCase(read_blinded_relations, encode_json_lines(RECORD | {"head": [0, 4], "tail": "purr"})),
    "relations.csv": ReaderCase(read_relations, b"text,head_start,head_end,tail,label\ncats purr,0,4,5-9,a\n"),
    "ddi.xml": ReaderCase(read_blinded_relations, DDI),
    "ddi.zip": ReaderCase(read_relations, encode_zip("ddi.xml", DDI)),
    "events.jsonl": ReaderCase(read_events, encode_json_lines(TREE | {"index": 1, "score": -1.5})),
    "events.conll": ReaderCase(read_events, b"0\tcats\t_\tN\t1\tnsubj\tcat\n1\tpurr\t3.0\tV\t1\troot\tpurr\n\n"),
    "roles.conllu": ReaderCase(build_task_reader(tasks.SRLConfig()), PROPOSITIONS),
    "trees.conllu": ReaderCase(build_task_reader(tasks.DependencyConfig()), CONLLU * 2),
    "questions.jsonl": ReaderCase(read_questions, encode_json_lines(QUESTION, QUESTION | {"answer": 2})),
    "questions.csv": ReaderCase(read_questions, b"id,question,A,B,answer\n1,He ___ it ___.,did; up,do; /,B\n"),
    "exam.txt": ReaderCase(read_questions, b"1. He ___ it.\nA. did B. do\nAnswer: A\n\n2. We ___.\n(a) go (b) goes\n"),
    "cloze.json": ReaderCase(read_questions, encode_json_lines(PASSAGE)),
    "vectors.txt": ReaderCase(lambda path: read_vectors(path, {"cats", "purr"}), b"2 2\ncats 0.5 1\npurr -1 2e-1\n"),
    "corpus.txt": ReaderCase(read_corpus, b"Cats purr.\nDogs\nbark.\n\nBirds sing.\n"),
    "corpus.jsonl": ReaderCase(read_corpus, encode_json_lines(RECORD | {"url": "wiki?curid=1"}, RECORD)),
    "corpus.csv": ReaderCase(read_corpus, b'id,text\n1,"cats, dogs"\n'),
    "corpus.parquet": ReaderCase(read_corpus, encode_parquet(RECORD, RECORD)),
    "corpus.conllu": ReaderCase(read_corpus, CONLLU * 2),
    "corpus.zip": ReaderCase(read_corpus, encode_zip("a.tar", encode_tar("a.jsonl", encode_json_lines(RECORD)))),
    "corpus.tar": ReaderCase(read_corpus, encode_tar("a.zip", encode_zip("a.jsonl", encode_json_lines(RECORD)))),
    "wiki_00": ReaderCase(read_corpus, b'<doc id="1">\nCats &amp; dogs&#33; <ref>x</ref>\n</doc>\n'),
    "recipe.yaml": ReaderCase(
        lambda path: load_config(FinetuneConfig, str(path)),
        b"extends: finetune/nli_tiny\ndata: {train: [a, ~/b]}\nparser: {model: p}\n"
        b"train:\n  lr: &r 1e-3\n  warmup: *r\n",
    ),
    "pipeline.yaml": ReaderCase(
        lambda path: build_plan(str(path), [], path.parent / "output", None),
        b"paths: {d: x}\nstages:\n  s:\n    run: finetune\n    settings: {data: {train: $d}}\n    seeds: [1]\n"
        b"    variants: {v: {recipe: finetune/nli_tiny}}\n  r: {run: report, arguments: [$s]}\n",
    ),
}


def mutate_content(content, generator):
    """Up to three times, truncate `content` at a random line or token, or delete, repeat, bit-flip or replace it."""
    for _ in range(generator.choice([1, 1, 2, 3])):
        pattern = rb".*\n?" if generator.random() < 0.2 else rb'"[^"]*"|\[[^\]]*\]|[\w.]+|(?s:.?)'
        start, end = generator.choice(list(re.finditer(pattern, content))).span()
        token = content[start:end]
        flipped_token = bytes([token[0] ^ 1 << generator.randrange(8)]) + token[1:] if token else b""
        inserted_token = generator.choice(INSERTED_TOKENS)
        replacements = [b"", token * 2, flipped_token, inserted_token, inserted_token + token]
        suffixes = [b"", *(replacement + content[end:] for replacement in replacements)]
        content = content[:start] + generator.choice(suffixes)
    return content


@pytest.mark.slow
@pytest.mark.parametrize("name", READER_CASES)
def test_corrupt_input_gives_a_result_or_a_user_error(name, tmp_path):
    case = READER_CASES[name]
    generator = random.Random(name)
    path = tmp_path / name
    path.write_bytes(case.valid_content)
    assert case.read(path)
    for _ in range(MUTATION_COUNT):
        content = mutate_content(case.valid_content, generator)
        path.write_bytes(content)
        try:
            json.dumps(case.read(path), default=repr, ensure_ascii=False).encode()  # The result must be writable.
        except UserError as error:
            assert str(error)
        except Exception as error:
            error.add_note(f"The file contained {content[:1500]!r}")
            raise


def build_gzip_bomb(prefix, repeated_bytes):
    """Return a gzip file that expands to `prefix` and 10 GB of `repeated_bytes`."""
    return gzip.compress(prefix) + gzip.compress(repeated_bytes * (10**7 // len(repeated_bytes))) * 1000


def build_entity_bomb():
    entities = "".join(f'<!ENTITY e{level + 1} "{f"&e{level};" * 10}">' for level in range(10))
    return f'<!DOCTYPE d [<!ENTITY e0 "aaaa">{entities}]><d>&e10;</d>'.encode()


def build_alias_bomb():
    aliases = "".join(f"a{level + 1}: &a{level + 1} [{f'*a{level}, ' * 10}]\n" for level in range(12))
    return f"a0: &a0 x\n{aliases}".encode()


READ_WITH_RESOURCE_LIMITS = """
import resource, sys
from pathlib import Path
from distsyn.config.recipes import read_recipe
from distsyn.data.datasets.ddi import read_ddi
from distsyn.data.io.readers import read_records
from distsyn.data.io.sources import read_sources
from distsyn.errors import UserError

resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
path = Path(sys.argv[1])
try:
    if path.suffix == ".yaml":
        read_recipe(str(path))
    elif path.suffix == ".xml":
        read_ddi(path, "train")
    else:
        [record.require_text("text") for source in read_sources(path) for record in read_records(source, "text")]
except UserError as error:
    print(error)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "build_content", "message"),
    [
        ("line.jsonl.gz", lambda: build_gzip_bomb(b'{"text": "', b"a"), "over 100,000,000 characters"),
        ("array.json.gz", lambda: build_gzip_bomb(b"[\n", b"1," * 500 + b"\n"), "over 100,000,000 characters"),
        ("text.jsonl", lambda: encode_json_lines({"text": "a " * 60_000}), "text.jsonl:1: 'text' has over 100,000"),
        ("entities.xml", build_entity_bomb, "not valid XML"),
        ("aliases.yaml", build_alias_bomb, "over 1,000,000 values"),
    ],
)
def test_input_past_a_limit_is_rejected_in_bounded_memory_and_time(tmp_path, name, build_content, message):
    (tmp_path / name).write_bytes(build_content())
    command = [sys.executable, "-c", READ_WITH_RESOURCE_LIMITS, tmp_path / name]
    result = subprocess.run(command, capture_output=True, text=True)
    assert message in result.stdout, result.stderr


def test_prose_is_not_read_as_one_unbounded_question(tmp_path):
    path = tmp_path / "novel.txt"
    path.write_text("It was a dark and stormy night.\n" * 100_000)
    with pytest.raises(UserError, match=r"novel\.txt:1: a question has over 20,000"):
        read_questions(path)
