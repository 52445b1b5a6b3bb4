import shutil
import unicodedata

import numpy as np
import pytest

from distsyn.data.corpus.documents import TextConfig
from distsyn.data.corpus.sample import ensure_sample_text
from distsyn.data.pretraining.encoding import encode_chunk
from distsyn.data.pretraining.subwords import RELATIONS, TAGS, SubwordEncoder
from distsyn.data.pretraining.text_source import TextSource
from distsyn.data.pretraining.wordpiece import count_normalized_words, train_wordpiece
from distsyn.errors import UserError
from distsyn.models.huggingface.loading import load_tokenizer
from distsyn.sentence import Sentence
from distsyn.stages.prepare import chunk_planner
from distsyn.storage.formats.shards import ShardDirectory, write_shard
from distsyn.storage.formats.token_cache import TokenCache
from parsing_workers.pool import InProcessPool
from tests.support import parse_with_rules, write_json_records

DOCUMENTS = [["the cat, don't!", "a dog"], ["old [SEP] </s> house"]]


@pytest.fixture(scope="module", params=["bert", "roberta"])
def tokenizer(request, tiny_transformer):
    return load_tokenizer(tiny_transformer(request.param))


def write_raw_corpus(directory, documents):
    return write_json_records(directory / "raw.jsonl", [{"text": "\n\n".join(paragraphs)} for paragraphs in documents])


def write_parsed_corpus(directory, documents):
    """Write one shard per paragraph."""
    shards = ShardDirectory(directory / "shards")
    shard_count = 0
    for document_index, paragraphs in enumerate(documents):
        for paragraph in paragraphs:
            sentence = parse_with_rules(paragraph)
            sentence.doc_id = str(document_index)
            write_shard(shards.get_shard_path(shard_count), [sentence])
            shard_count += 1
    shards.write_final_manifest(shard_count, {})
    return shards.path


def build_token_cache(directory, corpus_path, encoder, chunk_characters=None):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chunk_planner, "CHUNK_CHARS", chunk_characters or chunk_planner.CHUNK_CHARS)
        chunks = chunk_planner.plan_chunks(TextSource(corpus_path, TextConfig()), InProcessPool(), directory / "work")
    part_paths = [directory / f"{index}.npz" for index in range(len(chunks))]
    for chunk, part_path in zip(chunks, part_paths, strict=True):
        encode_chunk(encoder, chunk, part_path)
    shutil.rmtree(directory / "work", ignore_errors=True)
    TokenCache(directory).concatenate_parts(part_paths, corpus_path)
    return TokenCache(directory)


def test_wordpiece_training_is_deterministic_in_any_word_order(tmp_path):
    word_counts = count_normalized_words([ensure_sample_text(tmp_path).read_text("utf-8")[:100_000]], lowercase=False)
    vocabulary = train_wordpiece(word_counts, 1500)
    assert sorted(vocabulary.values()) == list(range(1500))
    assert train_wordpiece(word_counts, 1500) == train_wordpiece(dict(word_counts.most_common()), 1500) == vocabulary


@pytest.mark.parametrize(
    ("write_corpus", "chunk_characters", "with_trees"),
    [
        (write_raw_corpus, 1, False),
        (write_raw_corpus, 999, False),
        (write_parsed_corpus, 1, False),
        (write_parsed_corpus, 1, True),
    ],
)
def test_tokens_are_those_of_the_text_as_written(tmp_path, tokenizer, write_corpus, chunk_characters, with_trees):
    encoder = SubwordEncoder(tokenizer, with_trees)
    cache = build_token_cache(tmp_path, write_corpus(tmp_path, DOCUMENTS), encoder, chunk_characters)

    first_ids, second_ids = (
        tokenizer.backend_tokenizer.encode(" " + " ".join(paragraphs), add_special_tokens=False).ids
        for paragraphs in DOCUMENTS
    )
    assert isinstance(cache.tokens, np.memmap)
    assert cache.tokens["id"].tolist() == [*first_ids, tokenizer.sep_token_id, *second_ids]
    assert cache.tokens["id"].tolist().count(tokenizer.sep_token_id) == 1
    assert cache.documents.tolist() == [0, len(first_ids) + 1]


@pytest.mark.parametrize(
    ("write_corpus", "with_trees", "text"),
    [(write_raw_corpus, False, "the Café, a cat"), (write_parsed_corpus, True, "the 한국, a cat")],
)
def test_canonically_equivalent_text_gives_equal_tokens(tmp_path_factory, tokenizer, write_corpus, with_trees, text):
    token_ids = []
    for form in ("NFC", "NFD"):
        directory = tmp_path_factory.mktemp(form)
        corpus_path = write_corpus(directory, [[unicodedata.normalize(form, text)]])
        cache = build_token_cache(directory, corpus_path, SubwordEncoder(tokenizer, with_trees))
        token_ids.append(cache.tokens["id"].tolist())
    assert token_ids[0] == token_ids[1]


@pytest.mark.parametrize("file_name", ["tokens.bin", "manifest.json"])
def test_damaged_token_cache_file_is_named(tmp_path, tokenizer, file_name):
    build_token_cache(tmp_path, write_raw_corpus(tmp_path, DOCUMENTS), SubwordEncoder(tokenizer, with_trees=False))
    (tmp_path / file_name).write_bytes(b"\0\0")
    with pytest.raises(UserError, match=f"{file_name} is missing or damaged"):
        len(TokenCache(tmp_path).tokens)


def test_first_token_of_a_word_holds_its_arc(tiny_transformer):
    tokenizer = load_tokenizer(tiny_transformer("bert"))
    sentence = Sentence.from_words(["dogcat", "sees", "a", "birdtree"])
    sentence.heads = [2, 0, 4, 2]
    sentence.relations = ["nsubj:pass", "root", "unknown", "obj"]
    sentence.upos = ["NOUN", "VERB", "DET", "unknown"]

    (tokens,) = SubwordEncoder(tokenizer, with_trees=True)([sentence])

    word_offsets = np.flatnonzero(tokens["tag"])
    assert [tokenizer.decode(word["id"].tolist()) for word in np.split(tokens, word_offsets[1:])] == sentence.words
    assert (word_offsets + tokens["head"][word_offsets]).tolist() == word_offsets[[1, 1, 3, 1]].tolist()
    assert [RELATIONS[index] for index in tokens["relation"][word_offsets]] == ["nsubj", "root", "dep", "obj"]
    assert [TAGS[index - 1] for index in tokens["tag"][word_offsets]] == ["NOUN", "VERB", "DET", "X"]
