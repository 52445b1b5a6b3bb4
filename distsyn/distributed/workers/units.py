"""Reads and hashes a corpus on a pool of workers. The driver sees file sizes and counts, and no text."""

import json
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from itertools import chain
from pathlib import Path

from distsyn.data.corpus import plan
from distsyn.data.corpus.plan import ScanResult, Stream
from distsyn.data.corpus.reader import Corpus
from distsyn.data.corpus.spool import Spool, SpoolPart, SpoolTask, spool_stream
from distsyn.data.corpus.units import ByteRange, Unit
from distsyn.data.io.sources import strip_archive_suffix
from distsyn.distributed.workers.retries import call_function, run_in_order
from distsyn.storage.atomic import write_text
from distsyn.storage.fingerprints import INPUT_BLOCK_BYTES, FileBlock, hash_blocks
from distsyn.storage.json_files import read_json
from parsing_workers.pool import Job, Pool

MAX_BLOCKS_PER_CALL = 500

_KNOWN_FILES_NAME = "files.json"


def hash_blocks_on_workers(get_pool: Callable[[], Pool], blocks: Sequence[FileBlock]) -> list[str]:
    """Do the work of `hash_blocks` on a pool, unless it is so little that starting the pool would take longer."""
    batches: list[list[FileBlock]] = [[]]
    batch_bytes = 0
    for block in blocks:
        if batch_bytes >= INPUT_BLOCK_BYTES or len(batches[-1]) == MAX_BLOCKS_PER_CALL:
            batches.append([])
            batch_bytes = 0
        batches[-1].append(block)
        batch_bytes += block.byte_count
    if len(blocks) <= 4 * MAX_BLOCKS_PER_CALL and sum(block.byte_count for block in blocks) <= INPUT_BLOCK_BYTES:
        return hash_blocks(blocks)
    jobs = (call_function(partial(hash_blocks, batch), f"Hashing {batch[0].path}") for batch in batches)
    return list(chain.from_iterable(run_in_order(get_pool(), jobs)))


class _StreamState:
    """A stream, and the `stop_byte` of each of its parts once it has been read to its end."""

    def __init__(self, stream: Stream, spool: Spool) -> None:
        self.stream = stream
        self.spool = spool
        self.stop_bytes = spool.read_index()


class CorpusUnits:
    """Divides a corpus into units, and runs one job for each. The units do not depend on the number of workers.

    Args:
        corpus: The corpus. It is not iterated.
        unit_chars: The approximate size of a unit.
        work_directory: Holds scan results and spool files. All workers must see it. It is valid only for the same
            file contents, options and `unit_chars`, and the caller deletes it.

    Attributes:
        unit_count: The number of units, once `run_jobs` has finished.
        skipped_bytes: The input of the units that `run_jobs` has skipped so far.
    """

    def __init__(self, corpus: Corpus, unit_chars: int, work_directory: Path) -> None:
        self.corpus = corpus
        self.unit_chars = unit_chars
        self.work_directory = work_directory
        self.unit_count = 0
        self.skipped_bytes = 0
        self._keep_spool = False

    def run_jobs[Result](
        self,
        pool: Pool,
        create_job: Callable[[Unit], Job[Result]],
        is_finished: Callable[[int], bool] = lambda unit_index: False,
        keep_spool: bool = False,
    ) -> Iterator[Result]:
        """Yield the result of each unit's job, in the order in which they finish.

        Args:
            pool: Runs the jobs, and the scans and stream readers that they depend on.
            create_job: Returns a unit's job, in which a worker calls `unit.read_content()`.
            is_finished: Selects units, by index, that are skipped without being read.
            keep_spool: Keep each spool file after its job, so that a later call need not read the stream again.
        """

        def run_job(step: Unit | Job[None]) -> Job[list[Result]]:
            if not isinstance(step, Unit):
                yield from step
                return []
            result = yield from create_job(step)
            if isinstance(step.source, Path) and not keep_spool:
                step.source.unlink(missing_ok=True)
            return [result]

        self._keep_spool = keep_spool
        steps = self._iter_steps(self._plan_corpus(pool), is_finished)
        return chain.from_iterable(pool.run_jobs(None if step is None else run_job(step) for step in steps))

    def delete_spools(self) -> None:
        """Delete all copies of text. What remains is small, and lets a later call read only the units that it runs."""
        for path in self.work_directory.glob("*/"):
            Spool(path).delete_parts()
        (self.work_directory / _KNOWN_FILES_NAME).unlink(missing_ok=True)

    def _plan_corpus(self, pool: Pool) -> list[ByteRange | _StreamState]:
        corpus = self.corpus
        range_bytes = plan.get_range_bytes(self.unit_chars, corpus.options)
        tasks = plan.plan_scans(corpus.file_sizes, range_bytes)
        scans_path = self.work_directory / "scans.json"
        if not scans_path.exists():
            paths = [corpus.files[task.file_index] for task in tasks]
            jobs = (
                call_function(partial(plan.scan_file, path, task, range_bytes, corpus.options), f"Scanning {path}")
                for path, task in zip(paths, tasks, strict=True)
            )
            write_text(scans_path, json.dumps(run_in_order(pool, jobs)))
        scans = defaultdict(list)
        for task, fields in zip(tasks, read_json(scans_path), strict=True):
            scans[task.file_index].append(ScanResult(*fields))
        # Release 0.1.0 batched all files as one stream.
        stream_bytes = plan.UNITS_PER_STREAM * self.unit_chars if corpus.options.is_segmented else float("inf")
        entries = plan.iter_plan(corpus.files, corpus.file_sizes, scans, stream_bytes / corpus.options.sample_fraction)
        return [
            _StreamState(entry, Spool(self.work_directory / f"{index:06d}")) if isinstance(entry, Stream) else entry
            for index, entry in enumerate(entries)
        ]

    def _iter_steps(
        self, entries: Sequence[ByteRange | _StreamState], is_finished: Callable[[int], bool]
    ) -> Iterator[Unit | Job[None] | None]:
        """Yield the unfinished units in order, the jobs that read streams, and None while waiting for one of those."""
        self.unit_count = 0
        self.skipped_bytes = 0
        streams = [entry for entry in entries if isinstance(entry, _StreamState)]
        unread_streams = deque(state for state in streams if state.stop_bytes is None)
        for entry in entries:
            if isinstance(entry, ByteRange):
                yield from self._emit_unit(entry, int(entry.stop_byte) - entry.start.byte_offset, is_finished)
                continue
            if unread_streams and unread_streams[0] is entry:
                yield self._create_reader_job(unread_streams.popleft())
            elif entry.stop_bytes is not None and self._lacks_parts(entry, is_finished):
                entry.stop_bytes = None
                yield self._create_reader_job(entry)
            previous_stop_byte = 0
            for part in self._iter_parts(entry):
                if part:
                    yield from self._emit_unit(part.path, part.stop_byte - previous_stop_byte, is_finished)
                    previous_stop_byte = part.stop_byte
                else:  # A worker that would be idle reads a later stream.
                    yield self._create_reader_job(unread_streams.popleft()) if unread_streams else None

    def _emit_unit(
        self, source: ByteRange | Path, input_bytes: int, is_finished: Callable[[int], bool]
    ) -> Iterator[Unit]:
        unit = Unit(self.unit_count, input_bytes, source, self.corpus.options)
        self.unit_count += 1
        if not is_finished(unit.unit_index):
            yield unit
            return
        self.skipped_bytes += input_bytes
        if isinstance(source, Path) and not self._keep_spool:
            source.unlink(missing_ok=True)

    def _lacks_parts(self, state: _StreamState, is_finished: Callable[[int], bool]) -> bool:
        """Return whether the next stream, which has been read, has an unfinished unit whose spool file is deleted."""
        parts = state.spool.list_parts()
        part_indices = range(len(state.stop_bytes or ()))
        return any(index not in parts and not is_finished(self.unit_count + index) for index in part_indices)

    def _iter_parts(self, state: _StreamState) -> Iterator[SpoolPart | None]:
        """Yield the parts of a stream in order, and None whenever the next one is not written yet."""
        part_index = 0
        while state.stop_bytes is None:
            parts = state.spool.list_parts()
            if part_index not in parts:
                yield None
            while part_index in parts:
                yield parts[part_index]
                part_index += 1
        for index, stop_byte in enumerate(state.stop_bytes[part_index:], part_index):
            yield state.spool.get_part(index, stop_byte)

    def _create_reader_job(self, state: _StreamState) -> Job[None]:
        indices = state.stream.file_indices
        files = self.corpus.files[indices.start : indices.stop]
        sibling_indices = {index for file in files for index in self._archive_indices[strip_archive_suffix(str(file))]}
        earlier_archives = [self.corpus.files[index] for index in sorted(sibling_indices) if index < indices.start]
        task = SpoolTask(
            stream=state.stream,
            files=files,
            earlier_archives=earlier_archives,
            known_files_path=self._known_files_path,
            unit_chars=self.unit_chars,
            options=self.corpus.options,
            spool=state.spool,
        )
        state.stop_bytes = yield from call_function(partial(spool_stream, task), f"Reading {files[0]}")

    @cached_property
    def _archive_indices(self) -> dict[str, list[int]]:
        """The indices of the files that differ only in their archive and compression suffixes, by the common stem."""
        indices = defaultdict(list)
        for index, file in enumerate(self.corpus.files):
            indices[strip_archive_suffix(str(file))].append(index)
        return indices

    @cached_property
    def _known_files_path(self) -> Path:
        path = self.work_directory / _KNOWN_FILES_NAME
        write_text(path, json.dumps([str(file) for file in self.corpus.list_known_files()]))
        return path
