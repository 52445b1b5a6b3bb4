"""The chunks that workers read, and the filter on parse confidence."""

import gzip
import json
import random
from dataclasses import replace

import pytest

from distsyn.config.recipes import load_config
from distsyn.data.corpus import segments
from distsyn.data.corpus.documents import TextConfig
from distsyn.data.corpus.reader import batch_by_characters
from distsyn.data.pretraining.text_source import TextChunk, TextSource
from distsyn.errors import UserError
from distsyn.stages.prepare import PretrainConfig, chunk_planner, prepare_data
from distsyn.stages.worker_calls import restore_order
from distsyn.storage.formats.token_cache import TokenCache
from parsing_workers.pool import InProcessPool
from tests.support import TINY_BERT, TINY_BILM, generate_paragraphs, parse_with_rules, write_parsed_corpus


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def prepare_caches(*overrides, model="bert"):
    model_overrides = TINY_BERT if model == "bert" else TINY_BILM
    config = load_config(PretrainConfig, f"pretrain/{model}_tiny", [*model_overrides, "cache=cache", *overrides])
    prepared = prepare_data(config, download=False)
    return [TokenCache(directory) for directory in [*prepared.train_directories, prepared.dev_directory] if directory]


def generate_sentences(confidences, seed=0):
    """Return one sentence for each of `confidences`, in documents of four."""
    paragraphs = generate_paragraphs(len(confidences), seed)
    return [
        replace(parse_with_rules(paragraph), doc_id=str(index // 4), confidence=confidence)
        for index, (paragraph, confidence) in enumerate(zip(paragraphs, confidences, strict=True))
    ]


@pytest.mark.parametrize(("unit_chars", "chunk_chars"), [(300, 1000), (1000, 300), (500, 1), (500, 10**6)])
def test_chunks_equal_the_batches_of_one_sequential_reader(tmp_path, monkeypatch, unit_chars, chunk_chars):
    monkeypatch.setattr(segments, "BLOCK_BYTES", 256)
    monkeypatch.setattr(chunk_planner, "UNIT_CHARS", unit_chars)
    monkeypatch.setattr(chunk_planner, "CHUNK_CHARS", chunk_chars)
    corpus = tmp_path / "corpus"
    corpus.mkdir()
    text = "\n\n".join(generate_paragraphs(30))
    records = [json.dumps({"text": "\n\n".join(generate_paragraphs(seed % 3, seed))}) for seed in range(30)]
    (corpus / "a.txt").write_text(text)
    (corpus / "b.txt").write_text("\n" * 3000)
    (corpus / "c.jsonl").write_text("\n".join(records))
    (corpus / "d.txt.gz").write_bytes(gzip.compress(text.encode()))
    source = TextSource(corpus, TextConfig())

    chunks = chunk_planner.plan_chunks(source, InProcessPool(), tmp_path / "work")
    expected_batches = list(batch_by_characters(source.corpus, chunk_chars))
    previous_doc_ids = [None, *(batch[-1].id for batch in expected_batches[:-1])]
    assert [chunk.load_texts() for chunk in chunks] == list(zip(expected_batches, previous_doc_ids, strict=True))
    assert len({unit.unit_index for chunk in chunks for unit in chunk.units}) > 5


def test_vocabulary_sample_is_evenly_spaced_and_bounded():
    chunks = [TextChunk((), slice(0, 0), 10, str(index)) for index in range(100)]
    assert chunk_planner.sample_chunks(chunks, 200) == chunks[::8]


def test_results_are_yielded_in_index_order():
    assert list(restore_order(random.Random(0).sample(list(enumerate("abcdefg")), 7))) == list("abcdefg")


def test_too_many_rejected_records_stop_tokenization(tmp_path):
    (tmp_path / "corpus.jsonl").write_text('{"text": "A cat sees."}\n{"text": \n' * 5)
    with pytest.raises(UserError, match=r"50\.0% of the input cannot be used"):
        prepare_caches("data.train=corpus.jsonl")


class TestMinConfidence:
    @pytest.mark.parametrize("model", ["bert", "bilm"])
    def test_tokens_equal_those_of_shards_without_the_other_sentences(self, tmp_path, model):
        generator = random.Random(0)
        confidences = generator.choices([0.1, 0.7, 0.9], k=60)
        confidences[20:24] = [0.9, 0.1, 0.1, 0.7]  # One document, of which a whole shard is dropped.
        confidences[40:42] = [0.1, 0.9]  # A document whose first sentence is dropped, at the end of a shard.
        sentences = generate_sentences(confidences)
        shards = [sentences[:21], sentences[21:23], sentences[23:41], sentences[41:]]
        write_parsed_corpus(tmp_path / "all", *shards)
        write_parsed_corpus(tmp_path / "kept", *([s for s in shard if s.confidence >= 0.7] for shard in shards))

        (unfiltered_cache,) = prepare_caches("data.train=all", model=model)
        (cache,) = prepare_caches("data.train=all", "data.min_confidence=0.7", model=model)
        (expected_cache,) = prepare_caches("data.train=kept", model=model)
        assert cache.fingerprint == expected_cache.fingerprint != unfiltered_cache.fingerprint

    def test_dev_and_raw_text_are_not_filtered(self, tmp_path, text_file):
        write_parsed_corpus(tmp_path / "train", generate_sentences([0.9] * 20))
        write_parsed_corpus(tmp_path / "dev", generate_sentences([0.1] * 5, seed=1))
        overrides = [f"data.train=[train, {text_file}]", "data.dev=dev"]
        expected_fingerprints = [cache.fingerprint for cache in prepare_caches(*overrides)]
        caches = prepare_caches(*overrides, "data.min_confidence=0.5")
        assert [cache.fingerprint for cache in caches] == expected_fingerprints

    @pytest.mark.parametrize(
        ("confidences", "message"),
        [
            ([None, 0.9], r"000000\.parquet has sentences without a parse confidence"),
            ([0.9, None], r"000001\.parquet has sentences without a parse confidence"),
            ([0.1, 0.2], "keeps 0 of the 2 sentences"),
        ],
    )
    def test_shards_without_confident_sentences_are_refused(self, tmp_path, confidences, message):
        write_parsed_corpus(tmp_path / "shards", *([sentence] for sentence in generate_sentences(confidences)))
        with pytest.raises(UserError, match=message):
            prepare_caches("data.train=shards", "data.min_confidence=0.5")

    def test_raw_text_alone_is_refused(self, text_file):
        with pytest.raises(UserError, match="names no shards"):
            prepare_caches(f"data.train={text_file}", "data.min_confidence=0.5")
