"""Divides a corpus into the chunks that workers count and tokenize. The driver sees lengths, and no text.

Workers first summarize each unit of the corpus. A chunk is then a shard, or the consecutive paragraphs that reach
`CHUNK_CHARS`. A token cache's blocks and a vocabulary's sample depend on these boundaries, which units do not affect.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from distsyn.console import log, track_progress
from distsyn.data.corpus.counts import ReadCounts, get_position
from distsyn.data.corpus.reader import Corpus, count_characters
from distsyn.data.corpus.units import Unit
from distsyn.data.pretraining.text_source import ShardUnit, TextChunk, TextSource
from distsyn.distributed.workers.units import CorpusUnits
from distsyn.errors import UserError
from distsyn.stages.worker_calls import map_calls, restore_order, run_indexed_call
from parsing_workers.actor import FunctionCall
from parsing_workers.pool import Job, Pool

CHUNK_CHARS = 2_000_000
UNIT_CHARS = 500_000  # The unit at a chunk boundary is read for both chunks, so units are smaller.


class _UnitSummary(NamedTuple):
    unit: Unit
    text_lengths: np.ndarray  # The characters of each paragraph or treebank sentence.
    last_doc_id: str | None
    counts: ReadCounts


def plan_chunks(source: TextSource, pool: Pool, work_directory: Path) -> list[TextChunk]:
    """Return the chunks of `source`. They may refer to files in `work_directory`, which all workers must see."""
    with track_progress("Reading", source.total_bytes) as update:
        if source.corpus:
            return list(_group_texts(_summarize_corpus(source.corpus, pool, work_directory, update)))
        return _plan_shard_chunks(source, pool, update)


def sample_chunks(chunks: Iterable[TextChunk], max_characters: int) -> list[TextChunk]:
    """Return evenly spaced chunks, of at most about `max_characters` in total."""
    sampled_chunks: list[TextChunk] = []
    stride = 1
    for index, chunk in enumerate(chunks):
        if index % stride == 0:
            sampled_chunks.append(chunk)
            if len(sampled_chunks) > 1 and sum(item.character_count for item in sampled_chunks) > max_characters:
                sampled_chunks = sampled_chunks[::2]
                stride *= 2
    return sampled_chunks


def _plan_shard_chunks(source: TextSource, pool: Pool, update: Callable[[float], None]) -> list[TextChunk]:
    units = [ShardUnit(path, source.min_confidence) for path in source.files]
    summaries = map_calls(pool, (FunctionCall(unit.summarize_rows) for unit in units), f"Reading {source.path}")
    chunks = []
    previous_doc_id = None
    bytes_read = 0
    sentence_count = 0
    selected_count = 0
    for unit, summary in zip(units, summaries, strict=True):
        file_size = unit.path.stat().st_size
        chunks.append(TextChunk([unit], slice(0, summary.selected_count), file_size, previous_doc_id))
        if summary.selected_count:
            previous_doc_id = summary.last_doc_id
        bytes_read += file_size
        sentence_count += summary.sentence_count
        selected_count += summary.selected_count
        update(bytes_read)
    if source.min_confidence is not None:
        message = (
            f"data.min_confidence={source.min_confidence:g} keeps {selected_count:,} of the {sentence_count:,} "
            f"sentences of {source.path}."
        )
        if not selected_count:
            raise UserError(f"{message} Lower it.")
        log.info(message)
    return chunks


def _summarize_unit(unit: Unit) -> _UnitSummary:
    content = unit.read_content()
    text_lengths = np.fromiter(map(count_characters, content.texts), np.int64)
    last_doc_id = get_position(content.texts[-1])[0] if content.texts else None
    return _UnitSummary(unit, text_lengths, last_doc_id, content.counts)


def _summarize_corpus(
    corpus: Corpus, pool: Pool, work_directory: Path, update: Callable[[float], None]
) -> Iterator[_UnitSummary]:
    """Yield each unit's summary in order, and enforce the corpus's `max_rejected`."""

    def create_job(unit: Unit) -> Job[tuple[int, _UnitSummary]]:
        return run_indexed_call(unit.unit_index, FunctionCall(partial(_summarize_unit, unit)), f"Reading {corpus.root}")

    units = CorpusUnits(corpus, UNIT_CHARS, work_directory)
    counts = ReadCounts()
    bytes_read = 0
    for summary in restore_order(units.run_jobs(pool, create_job, keep_spool=True)):
        counts.add_counts(summary.counts)
        counts.stop_if_mostly_rejected(corpus.total_bytes, corpus.max_rejected)
        bytes_read += summary.unit.input_bytes
        update(bytes_read)
        yield summary
    counts.validate_rejection_rate(corpus.total_bytes, corpus.max_rejected)
    if counts.first_rejected:
        log.warning(
            f"Rejected {counts.rejected_count:,} records or paragraphs in {corpus.root}. "
            f"The first is {counts.first_rejected}."
        )


def _group_texts(summaries: Iterable[_UnitSummary]) -> Iterator[TextChunk]:
    """Yield the batches of `batch_by_characters(corpus, CHUNK_CHARS)`, as ranges of the units' texts."""
    units: list[Unit] = []  # Those of the unfinished chunk.
    text_lengths = np.zeros(0, np.int64)  # Of all their texts.
    start_index = 0  # The unfinished chunk's first text.
    previous_doc_id = None  # Of the text that precedes `units`.
    last_doc_id = None

    def build_chunk(stop_index: int) -> TextChunk:
        character_count = int(text_lengths[start_index:stop_index].sum())
        return TextChunk(tuple(units), slice(start_index, stop_index), character_count, previous_doc_id)

    for summary in summaries:
        if not len(summary.text_lengths):
            continue
        if start_index == len(text_lengths):
            units = []
            text_lengths = text_lengths[:0]
            start_index = 0
            previous_doc_id = last_doc_id
        units.append(summary.unit)
        text_lengths = np.concatenate([text_lengths, summary.text_lengths])
        while text_lengths[start_index:].sum() >= CHUNK_CHARS:
            stop_index = start_index + int(text_lengths[start_index:].cumsum().searchsorted(CHUNK_CHARS)) + 1
            yield build_chunk(stop_index)
            start_index = stop_index - (len(text_lengths) - len(summary.text_lengths))
            units = [summary.unit]
            text_lengths = summary.text_lengths
        last_doc_id = summary.last_doc_id
    if start_index < len(text_lengths):
        yield build_chunk(len(text_lengths))
