"""Projects the time of a parse on many workers: the real scheduler runs on a simulated clock, with measured rates."""

import heapq
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from distsyn.data.corpus.plan import ScanResult, scan_file
from distsyn.data.corpus.units import Unit
from distsyn.distributed.workers.retries import call_function
from distsyn.distributed.workers.units import CorpusUnits, hash_blocks_on_workers
from distsyn.stages.parse import ParseConfig
from distsyn.storage.atomic import create_temporary_directory
from distsyn.storage.fingerprints import INPUT_BLOCK_BYTES, compute_checksums, hash_blocks
from parsing_workers.pool import Job


class MeasuredRates(NamedTuple):
    """CPU seconds for each byte of input, and for each call that the driver sends."""

    hash_seconds: float
    scan_seconds: float
    parse_seconds: float
    call_seconds: float


class SimulatedPool:
    """A `Pool` in which no call runs. The driver sends one call at a time, and `seconds` is the simulated clock."""

    def __init__(self, worker_count: int, rates: MeasuredRates) -> None:
        self.worker_count = worker_count
        self.rates = rates
        self.seconds = 0.0

    def run_jobs[Result](self, jobs: Iterable[Job[Result] | None]) -> Iterator[Result]:
        """Run jobs of one call each."""
        running: list[tuple[float, int, Job[Result], Any]] = []
        call_indices = count()
        for job in filter(None, jobs):
            if len(running) == self.worker_count:
                yield self._finish_job(*heapq.heappop(running))
            call: Any = next(job)
            call_seconds, value = self._simulate_call(call.function)
            self.seconds += self.rates.call_seconds
            heapq.heappush(running, (self.seconds + call_seconds, next(call_indices), job, value))
        while running:
            yield self._finish_job(*heapq.heappop(running))

    def _finish_job[Result](self, end_time: float, call_index: int, job: Job[Result], value: Any) -> Result:
        self.seconds = max(self.seconds, end_time)
        try:
            job.send(value)
        except StopIteration as stop:
            return stop.value
        raise ValueError(f"Job {call_index} has more than one call.")

    def _simulate_call(self, call: partial[Any]) -> tuple[float, Any]:
        """Return the duration and the result of `call`."""
        if call.func is hash_blocks:
            (blocks,) = call.args
            return sum(block.byte_count for block in blocks) * self.rates.hash_seconds, [""] * len(blocks)
        if call.func is scan_file:
            path, task, range_bytes, _ = call.args
            byte_count = min(task.stop_byte, path.stat().st_size) - task.start_byte
            sizes = [min(range_bytes, byte_count - start) for start in range(0, byte_count, range_bytes)]
            return byte_count * self.rates.scan_seconds, ScanResult("TEXT", [(size, 0, size) for size in sizes])
        (unit,) = call.args
        return unit.input_bytes * self.rates.parse_seconds, None


class SimulationResult(NamedTuple):
    seconds: float
    shard_count: int


def simulate_parse(input_bytes: int, worker_count: int, rates: MeasuredRates) -> SimulationResult:
    """Simulate hashing, scanning and parsing one uncompressed file, on workers that have started."""
    pool = SimulatedPool(worker_count, rates)

    def create_job(unit: Unit) -> Job[Any]:
        return call_function(partial(Unit.read_content, unit), "Parsing")

    with create_temporary_directory() as directory:
        path = Path(directory, "sparse.txt")
        with path.open("wb") as file:
            file.truncate(input_bytes)
        config = ParseConfig.model_validate({"inputs": [path]})
        corpus = config.open_corpus()
        compute_checksums(corpus.files, None, INPUT_BLOCK_BYTES, partial(hash_blocks_on_workers, lambda: pool))
        units = CorpusUnits(corpus, config.get_shard_chars(corpus), directory / "work")
        shard_count = len(list(units.run_jobs(pool, create_job)))
    return SimulationResult(pool.seconds, shard_count)
