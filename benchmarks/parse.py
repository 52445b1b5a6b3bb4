"""Single-core parsing throughput against spaCy and stock Stanza. Model loading is not timed."""

import gc
import json
import os
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from distsyn.data.corpus.documents import TextConfig
from distsyn.data.corpus.reader import Corpus, batch_by_characters
from distsyn.distributed.hardware import disable_malloc_trimming
from distsyn.distributed.workers.driver import configure_worker_process
from distsyn.inference.parser_evaluation import join_paragraphs
from distsyn.parsers import BuiltinConfig, ParserConfig, StanzaConfig
from distsyn.parsers.language import identify_language
from distsyn.parsers.shard_worker import ShardWorker
from distsyn.parsers.stanza import select_fastest_route
from distsyn.sentence import Document, Sentence
from distsyn.storage.atomic import create_temporary_directory
from distsyn.storage.formats.shards import ShardDirectory, read_shard

SHARD_CHARS = 250_000


class TimedParse(NamedTuple):
    sentences: list[Sentence]
    cpu_seconds: float


def read_documents(path: Path) -> list[Document]:
    """Return the paragraphs of a corpus. A treebank's sentences are joined back into raw paragraphs."""
    texts = list(Corpus([path], TextConfig()))
    paragraphs = [text for text in texts if isinstance(text, Document)]
    return paragraphs + join_paragraphs(text for text in texts if isinstance(text, Sentence))


def time_shard_worker(config: ParserConfig, path: Path) -> TimedParse:
    """Time a worker's whole job, from reading a plain text file to writing its shards."""
    configure_worker_process()
    worker = ShardWorker(config, sentence_per_paragraph=False, device="cpu")
    calibration = {"route": select_fastest_route(torch.device("cpu"))}
    worker.parser.apply_calibration(calibration)  # Packing the weights is part of loading the model.
    identify_language("ceci est une phrase écrite dans une autre langue")  # Loads the language identifier's model.
    gc.freeze()
    with create_temporary_directory() as directory:
        text_path = directory / "text.txt"
        text_path.write_text("\n\n".join(paragraph.text for paragraph in read_documents(path)), encoding="utf-8")
        shards = ShardDirectory(directory)
        start_time = time.process_time()
        corpus = Corpus([text_path], TextConfig(layout="wrapped"))
        for index, texts in enumerate(batch_by_characters(corpus, SHARD_CHARS)):
            worker.parse_to_shard(texts, calibration, shards.get_shard_path(index))
        cpu_seconds = time.process_time() - start_time
        sentences = [sentence for shard_path in shards.list_written_shards() for sentence in read_shard(shard_path)]
    return TimedParse(sentences, cpu_seconds)


def compare_with_spacy(path: Path, spacy_python: str | None) -> Iterator[tuple[str, float]]:
    """Yield words per second, with the same word count for both. `spacy_python` is an interpreter that has spaCy."""
    sentences, cpu_seconds = time_shard_worker(BuiltinConfig(), path)
    word_count = sum(map(len, sentences))
    yield "distsyn", word_count / cpu_seconds
    if spacy_python:
        texts = json.dumps([" ".join(paragraph.text.split()) for paragraph in read_documents(path)])
        environment = os.environ | {
            "MALLOC_MMAP_MAX_": "0",
            "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1),
            "OMP_NUM_THREADS": "1",
            "OPENBLAS_NUM_THREADS": "1",
        }
        command = [spacy_python, "-P", str(Path(__file__).with_name("spacy_peer.py"))]
        yield "spaCy", word_count / float(subprocess.check_output(command, input=texts.encode(), env=environment))


def compare_with_stanza(path: Path, model_directory: Path) -> Iterator[tuple[str, float]]:
    """Yield words per second. Call this before anything has changed the process's allocator settings."""
    import stanza

    texts = [paragraph.text for paragraph in read_documents(path)]
    for name, options in {"stock": {}, "stock, tuned": {"depparse_batch_size": 1500}}.items():
        if options:
            disable_malloc_trimming()
        pipeline = stanza.Pipeline(
            "en",
            dir=str(model_directory),
            processors="tokenize,mwt,pos,lemma,depparse",
            download_method=None,
            use_gpu=False,
            logging_level="ERROR",
            **options,
        )
        start_time = time.process_time()
        documents = pipeline.bulk_process(texts)
        yield name, sum(document.num_words for document in documents) / (time.process_time() - start_time)
    stock_arcs = [(word.text, word.head, word.deprel) for document in documents for word in document.iter_words()]

    # Arcs are compared by position, so no paragraph may be rejected.
    sentences, cpu_seconds = time_shard_worker(StanzaConfig(model=model_directory, check_language=False), path)
    arcs = [
        arc for sentence in sentences for arc in zip(sentence.words, sentence.heads, sentence.relations, strict=True)
    ]
    match_count = sum(arc == stock_arc for arc, stock_arc in zip(arcs, stock_arcs, strict=True))
    print(f"  {match_count / len(stock_arcs):.2%} of {len(stock_arcs):,} arcs are the same")
    yield "distsyn", len(arcs) / cpu_seconds
