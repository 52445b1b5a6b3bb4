"""The prepare stage: token caches and their keys, and the pretraining recipes that read them."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
import tracemalloc

import numpy as np
import pytest
import transformers

from distsyn.config.recipes import load_config
from distsyn.data.pretraining import text_source
from distsyn.data.pretraining.dev_split import select_holdout
from distsyn.data.pretraining.legacy_caches import compute_legacy_key
from distsyn.errors import UserError
from distsyn.stages.prepare import PretrainConfig, cache_builder, chunk_planner, prepare_data, worker
from distsyn.stages.pretrain import PretrainStage, build_sequence_datasets
from distsyn.storage.formats.run_directory import RunDirectory
from distsyn.storage.formats.shards import ShardDirectory
from distsyn.storage.formats.token_cache import TokenCache
from tests.support import (
    PROJECT_ROOT,
    TINY_BERT,
    WORDS,
    generate_paragraphs,
    parse_with_rules,
    read_json_records,
    run_cli,
    write_json_records,
    write_parsed_corpus,
)
from tests.synthetic import enlarge_token_cache

PREPARE_ON_RAY = """
import sys
from distsyn.cli import main
from distsyn.stages.prepare import cache_builder, chunk_planner
cache_builder.MAX_IN_PROCESS_BYTES = 100
chunk_planner.CHUNK_CHARS = 1000
main(sys.argv[1:])
"""
SEQUENCE_LENGTH = 14  # TINY_BERT's model.max_length, without [CLS] and [SEP].


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DISTSYN_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def tokenizer_override(tmp_path):
    """Select a tokenizer that has one token for each word of `prose`, and one more if it keeps the case."""
    directory = tmp_path / "tokenizer"
    directory.mkdir()
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ".", *WORDS, *(word.capitalize() for word in WORDS)]
    (directory / "vocab.txt").write_text("\n".join(tokens))
    write_tokenizer_config(directory, do_lower_case=True)
    return f"model.tokenizer={directory}"


def write_tokenizer_config(directory, **values):
    (directory / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "BertTokenizer", **values}))


def load_recipe(*overrides):
    return load_config(PretrainConfig, "pretrain/bert_tiny", [*TINY_BERT, *overrides])


def get_train_cache(*overrides, **options):
    return TokenCache(prepare_data(load_recipe(*overrides), download=False, **options).train_directories[0])


def read_split_ids(*overrides, **options):
    """Return the training token ids and the dev token ids, each as one string with a character per token."""
    config = load_recipe(*overrides)
    datasets = build_sequence_datasets(config, prepare_data(config, download=False, **options))
    return [
        "".join(chr(token_id) for stream in dataset.streams for token_id in stream.read_tokens(0, len(stream))["id"])
        for dataset in datasets
    ]


def write_text_corpus(path, paragraphs):
    path.parent.mkdir(exist_ok=True)
    path.write_text("\n\n".join(paragraphs))
    return path


def write_record_corpus(path, documents):
    return write_json_records(path, [{"text": document} for document in documents])


def rewrite_with_same_size_and_mtime(path):
    stat = path.stat()
    path.write_text(path.read_text().replace(" cat", " dog"))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


@pytest.mark.slow
def test_large_corpus_is_tokenized_on_ray_and_never_in_the_training_job(tmp_path, pretrain, monkeypatch, capsys):
    monkeypatch.setattr(chunk_planner, "CHUNK_CHARS", 1000)
    expected_cache = get_train_cache(pretrain[2], "cache=in-process")
    monkeypatch.setattr(cache_builder, "MAX_IN_PROCESS_BYTES", 100)
    command = [*pretrain, "train.max_steps=1", "--out", "run"]
    assert run_cli(*command) == 2

    advised_arguments = capsys.readouterr().err.split("first run: distsyn ")[1].split()
    output = subprocess.check_output(
        [sys.executable, "-c", PREPARE_ON_RAY, *advised_arguments], cwd=PROJECT_ROOT, text=True
    )
    (cache,) = map(TokenCache, tmp_path.glob("cache/tokens/*"))
    assert f"{len(cache.tokens):,} tokens" in output
    assert cache.fingerprint == expected_cache.fingerprint

    monkeypatch.delattr(worker, "encode_chunk")
    assert run_cli(*command) == 0
    counts = re.search(r"([\d,]+) tokens to train on and ([\d,]+)", capsys.readouterr().err).groups()
    assert sum(int(count.replace(",", "")) for count in counts) == len(cache.tokens)


def test_interrupted_tokenization_resumes_from_its_parts(tmp_path, text_file, monkeypatch):
    monkeypatch.setattr(chunk_planner, "CHUNK_CHARS", 1000)
    part_names = []
    encode_chunk = worker.encode_chunk

    def fail_on_third_call(encoder, chunk, part_path):
        part_names.append(part_path.name)
        if len(part_names) == 3:
            raise OSError("No space left on device")
        encode_chunk(encoder, chunk, part_path)

    monkeypatch.setattr(worker, "encode_chunk", fail_on_third_call)
    command = ["prepare", "pretrain/bert_tiny", f"data.train={text_file}", *TINY_BERT]
    assert [run_cli(*command), run_cli(*command)] == [2, 0]
    assert part_names[:5] == [f"00000{index}.npz" for index in (0, 1, 2, 2, 3)]
    assert not list(tmp_path.glob("cache/token-parts/*"))


def test_cache_follows_content_and_not_size_mtime_or_location(tmp_path):
    corpus = write_text_corpus(tmp_path / "corpus.txt", generate_paragraphs(20))
    original_cache = get_train_cache("data.train=corpus.txt")
    (tmp_path / "moved").mkdir()
    assert get_train_cache(f"data.train={shutil.copy(corpus, 'moved')}").path == original_cache.path

    rewrite_with_same_size_and_mtime(corpus)
    expected_fingerprint = get_train_cache("data.train=corpus.txt", "cache=empty").fingerprint
    assert get_train_cache("data.train=corpus.txt").fingerprint == expected_fingerprint != original_cache.fingerprint


def test_cache_follows_tokenizer_config(tmp_path, tokenizer_override):
    overrides = [
        f"data.train={write_text_corpus(tmp_path / 'corpus.txt', generate_paragraphs(20))}",
        tokenizer_override,
    ]
    uncased_fingerprint = get_train_cache(*overrides).fingerprint
    write_tokenizer_config(tmp_path / "tokenizer", do_lower_case=False)
    expected_fingerprint = get_train_cache(*overrides, "cache=empty").fingerprint
    assert get_train_cache(*overrides).fingerprint == expected_fingerprint != uncased_fingerprint


class TestLegacyCache:
    """Release 0.1.0 named a token cache after its files' paths, sizes and mtimes."""

    @pytest.fixture
    def overrides(self, tmp_path, tokenizer_override):
        return [f"data.train={write_text_corpus(tmp_path / 'corpus.txt', generate_paragraphs(20))}", tokenizer_override]

    @pytest.fixture
    def legacy_cache(self, tmp_path, overrides):
        config = load_recipe(*overrides)
        _, model_fingerprint = config.model.fetch_pretrained_files(download=False)
        source = text_source.TextSource(config.data.train, config.text)
        legacy_key = compute_legacy_key([source], "bert", model_fingerprint, False, 2)
        cache_path = get_train_cache(*overrides).path
        legacy_path = cache_path.rename(cache_path.with_name(legacy_key))
        time.sleep(0.02)  # Later changes must get a later ctime, and the kernel's clock ticks every few milliseconds.
        return TokenCache(legacy_path)

    def test_unchanged_large_corpus_is_not_tokenized_again(self, overrides, legacy_cache, monkeypatch):
        monkeypatch.setattr(cache_builder, "MAX_IN_PROCESS_BYTES", 0)
        assert get_train_cache(*overrides).path == legacy_cache.path

    def test_corpus_with_new_ctime_is_verified_once(self, tmp_path, overrides, legacy_cache, monkeypatch):
        (tmp_path / "corpus.txt").chmod(0o600)
        assert get_train_cache(*overrides).path == legacy_cache.path
        monkeypatch.setattr(cache_builder, "MAX_IN_PROCESS_BYTES", 0)
        assert get_train_cache(*overrides).path == legacy_cache.path

    def test_changed_corpus_is_tokenized_again(self, tmp_path, overrides, legacy_cache):
        rewrite_with_same_size_and_mtime(tmp_path / "corpus.txt")
        assert get_train_cache(*overrides).fingerprint != legacy_cache.fingerprint

    def test_changed_tokenizer_config_is_applied(self, tmp_path, overrides, legacy_cache):
        write_tokenizer_config(tmp_path / "tokenizer", do_lower_case=False)
        assert get_train_cache(*overrides).fingerprint != legacy_cache.fingerprint


class TestDevLeakage:
    def test_dev_file_inside_the_training_directory_is_not_trained_on(self, tmp_path, tokenizer_override):
        write_text_corpus(tmp_path / "corpus/main.txt", generate_paragraphs(20))
        write_text_corpus(tmp_path / "corpus/dev.txt", generate_paragraphs(5, seed=1))
        overrides = ["data.dev=corpus/dev.txt", tokenizer_override]
        expected_ids = read_split_ids("data.train=corpus/main.txt", *overrides)
        assert read_split_ids("data.train=corpus", *overrides) == expected_ids

    @pytest.mark.parametrize(
        ("train_path", "dev_path", "message"),
        [
            ("corpus/main.txt", "corpus/main.txt", "Every file of data.train .*main.txt"),
            ("corpus/main.txt", "corpus", "Every file of data.train .*main.txt"),
            ("corpus", "copy.txt", "copy.txt in data.dev has the same content as .*main.txt"),
            ("shards", "shards", "Every file of data.train .*shards"),
            ("corpus", "shards", "100% of the text of data.dev .*shards"),
            ("shards", "corpus", "100% of the text of data.dev .*corpus"),
            ("corpus", "records.jsonl", "100% of the text of data.dev .*records.jsonl"),
            ("records.jsonl", "tail.txt", "100% of the text of data.dev .*tail.txt"),
        ],
    )
    def test_dev_that_is_training_text_is_refused(self, tmp_path, tokenizer_override, train_path, dev_path, message):
        paragraphs = generate_paragraphs(20)
        shutil.copy(write_text_corpus(tmp_path / "corpus/main.txt", paragraphs), "copy.txt")
        write_parsed_corpus(tmp_path / "shards", [parse_with_rules(paragraph) for paragraph in paragraphs])
        write_record_corpus(tmp_path / "records.jsonl", paragraphs)
        write_text_corpus(tmp_path / "tail.txt", paragraphs[15:])
        with pytest.raises(UserError, match=message):
            read_split_ids(f"data.train={train_path}", f"data.dev={dev_path}", tokenizer_override)

    def test_small_overlap_with_dev_is_removed_from_training(self, tmp_path, tokenizer_override):
        documents = generate_paragraphs(40)
        write_record_corpus(tmp_path / "dev.jsonl", documents[:10])
        write_record_corpus(tmp_path / "clean.jsonl", documents[10:])
        write_record_corpus(tmp_path / "overlapping.jsonl", [documents[3], *documents[10:]])
        overrides = ["data.dev=dev.jsonl", tokenizer_override]
        clean_train_ids, clean_dev_ids = read_split_ids("data.train=clean.jsonl", *overrides)
        train_ids, dev_ids = read_split_ids("data.train=overlapping.jsonl", *overrides)
        assert dev_ids == clean_dev_ids
        assert train_ids.lstrip("\3") == clean_train_ids  # Token 3 is [SEP].

    @pytest.mark.parametrize("train_paths", ["both.jsonl", "[first.jsonl, second.jsonl]"])
    def test_copies_of_held_out_documents_are_not_trained_on(self, tmp_path, tokenizer_override, train_paths):
        documents = generate_paragraphs(500)
        write_record_corpus(tmp_path / "first.jsonl", documents)
        write_record_corpus(tmp_path / "second.jsonl", documents[::-1])
        write_record_corpus(tmp_path / "both.jsonl", documents + documents[::-1])
        train_ids, dev_ids = read_split_ids(f"data.train={train_paths}", tokenizer_override)
        dev_documents = set(dev_ids.split("\3")) - {""}
        assert len(dev_documents) > 20
        assert not dev_documents & set(train_ids.split("\3"))
        assert len(train_ids) > 15 * len(dev_ids)

    def test_highly_repetitive_corpus_gets_a_smaller_holdout(self, tmp_path, tokenizer_override):
        write_text_corpus(tmp_path / "corpus.txt", generate_paragraphs(10) * 50)
        train_ids, dev_ids = read_split_ids("data.train=corpus.txt", tokenizer_override)
        assert len(dev_ids) >= 32
        assert not any(dev_ids[start : start + 32] in train_ids for start in range(len(dev_ids) - 31))

    def test_unfinished_legacy_run_keeps_its_data(self, tmp_path, tokenizer_override):
        write_text_corpus(tmp_path / "corpus/main.txt", generate_paragraphs(20))
        write_text_corpus(tmp_path / "corpus/dev.txt", generate_paragraphs(5, seed=1))
        legacy_run = RunDirectory(tmp_path / "run")
        legacy_run.write_manifest({"identity": {}})
        legacy_run.get_checkpoint(1).write_manifest({})
        overrides = ["data.train=corpus", "data.dev=corpus/dev.txt", tokenizer_override]
        train_ids, dev_ids = read_split_ids(*overrides, run=legacy_run)
        assert train_ids.startswith(dev_ids)


@pytest.mark.parametrize("override", ["data.train=", "data.train=[]", "data.dev=dev.txt"])
def test_sample_text_never_replaces_named_input(tmp_path, override, capsys):
    write_text_corpus(tmp_path / "dev.txt", generate_paragraphs(5))
    assert run_cli("pretrain", "pretrain/bert_tiny", override, "--out", "run") == 2
    assert "data.train" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_corpora_mix_by_weight(tmp_path, text_file):
    rng = np.random.default_rng(0)
    write_record_corpus(tmp_path / "digits.jsonl", [" ".join(map(str, rng.integers(10, size=27))) for _ in range(30)])
    config = load_recipe(f"data.train=[{text_file},digits.jsonl]", "data.weights=[1,3]")
    prepared = prepare_data(config, download=False)
    digit_ids = set(TokenCache(prepared.train_directories[1]).tokens["id"].tolist())
    dataset, _ = build_sequence_datasets(config, prepared)
    digit_count = sum(set(dataset.read_sequence(index)["id"].tolist()) <= digit_ids for index in range(len(dataset)))
    assert digit_count / len(dataset) == pytest.approx(0.75, abs=0.01)


def test_five_billion_tokens_take_no_more_memory_than_five_million(text_file):
    config = load_recipe(f"data.train={text_file}")
    peak_bytes = []
    for token_count in (5 * 10**6, 5 * 10**9):
        enlarge_token_cache(get_train_cache(f"data.train={text_file}").path, token_count)
        tracemalloc.start()
        prepared = prepare_data(config, download=False)
        select_holdout(TokenCache(prepared.train_directories[0]), 100_000)
        dataset, _ = build_sequence_datasets(config, prepared)
        assert len(dataset.read_sequence(len(dataset) - 2, step=10**6)) == SEQUENCE_LENGTH
        peak_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert len(dataset) == pytest.approx(5e9 / SEQUENCE_LENGTH, rel=1e-3)
    assert peak_bytes[1] < 1.2 * peak_bytes[0]


@pytest.mark.slow
def test_syntax_aware_pretraining_needs_shards_learns_heads_and_exports_a_plain_bert(tmp_path, pretrain, capsys):
    command = [*pretrain, "model.mask_unit=subtree", "model.tree_weight=1", "train.max_steps=30", "train.lr=0.01"]
    assert run_cli(*command, "--out", "run") == 2
    assert "Run `distsyn parse`" in capsys.readouterr().err

    sentences = [parse_with_rules(paragraph) for paragraph in generate_paragraphs(200)]
    for sentence in sentences:
        sentence.heads = [*range(2, len(sentence) + 1), 0]  # The next word. An untrained scorer prefers the previous.
    write_parsed_corpus(tmp_path / "shards", sentences)
    assert run_cli(*command, "data.train=shards", "--out", "run") == 0
    assert read_json_records(tmp_path / "run/metrics.jsonl")[-1]["dev_head_accuracy"] > 0.8

    assert run_cli("export", "run", "--format", "hf", "--out", "hf") == 0
    _, loading_info = transformers.AutoModelForMaskedLM.from_pretrained(tmp_path / "hf", output_loading_info=True)
    assert not any(loading_info.values())


def test_new_bert_uses_the_tokenizer_of_model_tokenizer(tmp_path, pretrain, tiny_transformer):
    tokenizer_directory = tiny_transformer("roberta")
    (tokenizer_directory / "model.safetensors").unlink()
    assert run_cli(*pretrain, f"model.tokenizer={tokenizer_directory}", "train.max_steps=2", "--out", "run") == 0
    saved_tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "run/model")
    expected_tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_directory)
    assert saved_tokenizer("the old cat")["input_ids"] == expected_tokenizer("the old cat")["input_ids"]


def test_new_bert_is_syntax_aware_by_default_if_every_corpus_is_parsed(tmp_path, text_file):
    def is_syntax_aware(*overrides):
        return load_config(PretrainConfig, "pretrain/bert_small", overrides).model.needs_trees

    ShardDirectory(tmp_path / "shards").write_final_manifest(0, {})
    assert is_syntax_aware("data.train=shards")
    assert not is_syntax_aware(f"data.train=[shards, {text_file}]")
    assert not is_syntax_aware("data.train=shards", "model.mask_unit=word")
    assert not is_syntax_aware("data.train=shards", "model.init=any/name")


def test_cost_estimate_comes_from_a_short_trial(text_file):
    estimate = PretrainStage().estimate_cost(load_recipe(f"data.train={text_file}", "train.max_steps=2"))
    assert estimate.seconds > 0
    assert estimate.output_bytes > 0
