"""Triple queries as whole commands, over the shards of 100 MB of text."""

import shutil
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from benchmarks.parse import read_documents
from benchmarks.processes import run_python
from distsyn.data.corpus.reader import batch_by_characters
from distsyn.parsers import BuiltinConfig
from distsyn.storage.atomic import create_temporary_directory
from distsyn.storage.formats.shards import ShardDirectory, write_shard

CORPUS_CHARACTERS = 100_000_000
SHARD_CHARACTERS = 250_000
MAX_PARSED_SHARDS = 8
QUERIES = (
    "count relation=obj head=make --by dependent",
    "count dependent_tag=NOUN --by head,head_tag --ignore-case",
    "count",
    "search relation=obj head=make",
    "search head=no-such-word",
)


def write_copied_corpus(text_path: Path, shards: ShardDirectory) -> str:
    """Parse the first shards of `text_path`, copy them until they hold `CORPUS_CHARACTERS`, and describe the result."""
    parser = BuiltinConfig().build("cpu")
    shard_sizes: list[int] = []
    for paragraphs in islice(batch_by_characters(read_documents(text_path), SHARD_CHARACTERS), MAX_PARSED_SHARDS):
        write_shard(shards.get_shard_path(len(shard_sizes)), parser.parse_documents(paragraphs))
        shard_sizes.append(sum(len(paragraph.text) for paragraph in paragraphs))
    parsed_count = len(shard_sizes)
    parsed_megabytes = sum(shard_sizes) / 1e6
    while sum(shard_sizes) < CORPUS_CHARACTERS:
        source_index = len(shard_sizes) % parsed_count
        shutil.copy(shards.get_shard_path(source_index), shards.get_shard_path(len(shard_sizes)))
        shard_sizes.append(shard_sizes[source_index])
    word_count = shards.write_final_manifest(len(shard_sizes), {})["words"]
    return f"{word_count:,} words in {len(shard_sizes):,} shards, copied from {parsed_megabytes:.1f} MB of parsed text"


def measure_triple_queries(text_path: Path) -> Iterator[str]:
    """Yield the lines of a table of seconds and peak memory. Copies have fewer distinct triples than real text."""
    with create_temporary_directory() as directory:
        yield f"distsyn triples, on {write_copied_corpus(text_path, ShardDirectory(directory))}"
        for query in QUERIES:
            command, *arguments = query.split()
            seconds, gigabytes = run_python("-m", "distsyn", "triples", command, directory, *arguments)
            yield f"  {query:<60}{seconds:6.1f} s{gigabytes:6.2f} GB"
