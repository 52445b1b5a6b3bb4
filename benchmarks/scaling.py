"""How `distsyn parse` scales with the size of its input and the number of workers."""

import ctypes
import gzip
import json
import mmap
import os
import shutil
import time
from collections.abc import Callable, Iterator
from itertools import cycle, repeat
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.parse import read_documents, time_shard_worker
from benchmarks.processes import run_python
from benchmarks.simulation import MeasuredRates, simulate_parse
from distsyn.data.corpus import plan
from distsyn.data.corpus.documents import TextConfig
from distsyn.data.corpus.reader import Corpus
from distsyn.data.corpus.units import Unit
from distsyn.distributed.workers.units import CorpusUnits
from distsyn.parsers import BuiltinConfig
from distsyn.storage.atomic import create_temporary_directory
from distsyn.storage.fingerprints import FileBlock, hash_blocks
from distsyn.storage.formats.shards import ShardDirectory
from parsing_workers.pool import InProcessPool, Job

CASES = ((10, 2), (100, 2), (30, 1), (30, 2))  # (input megabytes, workers)
DRIVER_MEGABYTES = (100, 2100)
SHARD_CHARS = 2_000_000  # The default for 2 GB and more.
FULL_SIZE_BYTES = 26 * 10**9
FULL_SIZE_WORKERS = 2048
PADDING_CHARS = 50_000


class DriverUsage(NamedTuple):
    """Of the driver's process, with all its threads. Ray's own processes and the workers are not included."""

    import_seconds: float
    cpu_seconds: float
    peak_gigabytes: float

    def format_line(self, description: str) -> str:
        return (
            f"{description}: the driver used {self.cpu_seconds:.2f} CPU s, of which imports {self.import_seconds:.2f}, "
            f"and {self.peak_gigabytes:.3f} GB of memory"
        )


def write_repeated_text(corpus_path: Path, output_path: Path, megabytes: int) -> None:
    """Repeat the paragraphs of `corpus_path` up to a size."""
    paragraphs = cycle([paragraph.text.encode() + b"\n\n" for paragraph in read_documents(corpus_path)])
    with output_path.open("wb") as file:
        remaining_bytes = megabytes * 10**6
        while remaining_bytes > 0:
            remaining_bytes -= file.write(next(paragraphs))


def measure_scaling(corpus_path: Path) -> Iterator[str]:
    """Yield the wall-clock time and peak memory of the whole command, with the built-in parser, for each case."""
    for megabytes, worker_count in CASES:
        with create_temporary_directory() as directory:
            input_path = directory / "text.txt"
            shards = ShardDirectory(directory / "shards")
            write_repeated_text(corpus_path, input_path, megabytes)
            overrides = [f"workers={worker_count}", "device=cpu"]
            usage = run_python("-m", "distsyn", "parse", input_path, *overrides, "--out", shards.path)
            manifest = shards.read_manifest()
            yield (
                f"{megabytes:>4} MB on {worker_count} workers: {usage.seconds:4.0f} s, "
                f"{manifest['words'] / usage.seconds:7,.0f} words/s, {usage.peak_gigabytes:.2f} GB peak, "
                f"{manifest['bytes'] / manifest['words']:.2f} bytes per word"
            )


def measure_driver(corpus_path: Path) -> Iterator[str]:
    """Yield the driver's cost with a parser that does nothing, the input read on resuming, and a projection."""
    with create_temporary_directory() as directory:
        input_path = directory / "text.txt"
        usages = []
        for megabytes in DRIVER_MEGABYTES:
            write_repeated_text(corpus_path, input_path, megabytes)
            shards = ShardDirectory(directory / str(megabytes))
            usages.append(_run_null_parser(input_path, shards))
            yield usages[-1].format_line(f"{megabytes:,} MB of text")
        added_seconds = np.diff([usage.cpu_seconds - usage.import_seconds for usage in usages]).item()
        seconds_per_byte = added_seconds / (np.diff(DRIVER_MEGABYTES).item() * 1e6)
        yield f"each further GB costs the driver {seconds_per_byte * 1e9:.2f} CPU s"
        yield _measure_resuming(input_path, shards)
        yield from _project_full_size(corpus_path, input_path, shards, seconds_per_byte * SHARD_CHARS)
    yield measure_decompression(corpus_path)
    yield measure_full_size_driver()


def measure_decompression(corpus_path: Path) -> str:
    """Return the rate at which the one reader of a gzip file supplies the other workers."""
    with create_temporary_directory() as directory:
        text_path = directory / "text.txt"
        write_repeated_text(corpus_path, text_path, DRIVER_MEGABYTES[0])
        compressed_path = directory / "compressed.txt.gz"
        compressed_path.write_bytes(gzip.compress(text_path.read_bytes(), compresslevel=6))
        units = CorpusUnits(Corpus([compressed_path], TextConfig()), SHARD_CHARS, directory / "work")
        seconds = _measure_cpu_seconds(
            lambda: list(units.run_jobs(InProcessPool(), _create_no_job, lambda index: True))
        )
    return f"one core divides a gzip file into units at {DRIVER_MEGABYTES[0] / seconds:.0f} MB/s of text"


def _create_no_job(unit: Unit) -> Job[None]:
    yield from ()


def measure_full_size_driver() -> str:
    """Run the driver on `FULL_SIZE_BYTES` of JSON Lines.

    Each record is mostly a field that is not parsed. That saves the workers' time, and not the driver's.
    """
    line = json.dumps({"text": "The river rose.", "padding": "x" * PADDING_CHARS}).encode() + b"\n"
    with create_temporary_directory() as directory:
        if shutil.disk_usage(directory).free < 2 * FULL_SIZE_BYTES:
            return f"full size: not measured, because {directory} has less than {2 * FULL_SIZE_BYTES:,} bytes free"
        input_path = directory / "padded.jsonl"
        with input_path.open("wb") as file:
            file.writelines(repeat(line, FULL_SIZE_BYTES // len(line)))
        usage = _run_null_parser(input_path, ShardDirectory(directory / "shards"))
    return usage.format_line(f"{FULL_SIZE_BYTES / 1e9:.0f} GB of padded JSON Lines")


def _run_null_parser(input_path: Path, shards: ShardDirectory) -> DriverUsage:
    usage_path = input_path.with_name("usage.json")
    program = ["-c", "from benchmarks.null_parser import run_driver; run_driver()", usage_path]
    overrides = [
        "parser.kind=null_parser",
        "device=cpu",
        f"shard_chars={SHARD_CHARS}",
        f"cache={input_path.parent}/cache",
    ]
    run_python(*program, "parse", input_path, *overrides, "--out", shards.path)
    return DriverUsage(*json.loads(usage_path.read_text()))


def _count_cached_bytes(path: Path) -> int:
    """Return how much of a file is in the page cache."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapping:
        address = ctypes.c_void_p(np.frombuffer(mapping, np.uint8).ctypes.data)
        page_flags = (ctypes.c_ubyte * (len(mapping) // mmap.PAGESIZE + 1))()
        if ctypes.CDLL(None).mincore(address, ctypes.c_size_t(len(mapping)), page_flags):
            raise OSError(f"mincore failed for {path}")
    return int((np.array(page_flags) & 1).sum()) * mmap.PAGESIZE


def _measure_resuming(input_path: Path, shards: ShardDirectory) -> str:
    """Delete the last 1% of the shards and run again. The page cache shows what any process read, with readahead."""
    paths = shards.list_written_shards()
    for path in paths[len(paths) * 99 // 100 :]:
        path.unlink()
    with input_path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if _count_cached_bytes(input_path):
        return "resuming: not measured, because this file system does not evict files from the page cache"
    _run_null_parser(input_path, shards)
    byte_count = _count_cached_bytes(input_path)
    fraction = byte_count / input_path.stat().st_size
    return f"resuming at 99% read {byte_count / 1e6:.0f} MB of the input, or {fraction:.1%}"


def _measure_cpu_seconds(function: Callable[[], object]) -> float:
    start_time = time.process_time()
    function()
    return time.process_time() - start_time


def _project_full_size(
    corpus_path: Path, input_path: Path, shards: ShardDirectory, call_seconds: float
) -> Iterator[str]:
    options = Corpus([input_path], TextConfig()).options
    range_bytes = plan.get_range_bytes(SHARD_CHARS, options)
    (task, *_) = plan.plan_scans([input_path.stat().st_size], range_bytes)
    hash_seconds = _measure_cpu_seconds(lambda: hash_blocks([FileBlock(input_path, 0, task.stop_byte)]))
    scan_seconds = _measure_cpu_seconds(lambda: plan.scan_file(input_path, task, range_bytes, options))
    sample_path = input_path.with_name("sample.txt")
    write_repeated_text(corpus_path, sample_path, 1)
    sentences, parse_seconds = time_shard_worker(BuiltinConfig(), sample_path)
    rates = MeasuredRates(
        hash_seconds=hash_seconds / task.stop_byte,
        scan_seconds=scan_seconds / task.stop_byte,
        parse_seconds=parse_seconds / sample_path.stat().st_size,
        call_seconds=call_seconds,
    )
    yield (
        f"one core hashes {1e-6 / rates.hash_seconds:.0f} MB/s, scans {1e-6 / rates.scan_seconds:.0f} MB/s and parses "
        f"{1e-6 / rates.parse_seconds:.3f} MB/s ({sum(map(len, sentences)) / parse_seconds:,.0f} words/s)"
    )
    shard_count = len(shards.list_written_shards())
    footer_seconds = _measure_cpu_seconds(lambda: list(shards.iter_footers(shard_count))) / shard_count
    for parser_name, parse_seconds in [("no parser", 0), ("the built-in parser", rates.parse_seconds)]:
        result = simulate_parse(FULL_SIZE_BYTES, FULL_SIZE_WORKERS, rates._replace(parse_seconds=parse_seconds))
        yield (
            f"simulated {FULL_SIZE_BYTES / 1e9:.0f} GB on {FULL_SIZE_WORKERS:,} workers with {parser_name}: "
            f"{result.seconds + result.shard_count * footer_seconds:.0f} s for {result.shard_count:,} shards, "
            "without start-up or file system limits"
        )
