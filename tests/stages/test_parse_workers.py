"""`distsyn parse` on real Ray: the memory of its processes, and recovery when they are killed."""

import contextlib
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import distsyn
from distsyn.errors import UserError
from distsyn.parsers.shard_worker import create_calibration_job
from parsing_workers.pool import WorkerDied
from tests.support import (
    DISTSYN,
    PROJECT_ROOT,
    WORKER_COUNT,
    generate_paragraphs,
    get_modification_times,
    read_json_records,
    read_manifest,
    run_cli,
)


def start_parse(*arguments):
    return psutil.Popen([DISTSYN, "parse", *map(str, arguments), "device=cpu"], stderr=subprocess.PIPE, text=True)


def wait_for_shards(job, directory, shard_count):
    while len(list(directory.glob("*.parquet"))) < shard_count:
        assert job.poll() is None, job.stderr.read()
        time.sleep(0.02)


def list_workers(job):
    return [process for process in job.children(recursive=True) if process.name().startswith("ray::Actor")]


def assert_processes_exit(processes):
    _, running_processes = psutil.wait_procs(processes, timeout=10)
    assert not [process for process in running_processes if process.status() != psutil.STATUS_ZOMBIE]


def read_peak_memory_kb(process):
    return int(Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0])


@pytest.mark.slow
def test_peak_memory_does_not_grow_with_file_size(tmp_path):
    input_path = tmp_path / "text.txt"
    total_peaks = []
    for copy_count in (1, 6):
        input_path.write_text("\n\n".join(generate_paragraphs(800) * copy_count))
        job = start_parse(input_path, "workers=1", "shard_chars=40000", "--out", tmp_path / str(copy_count))
        peaks_by_pid = {}
        while job.poll() is None:
            with contextlib.suppress(psutil.Error, OSError, IndexError):
                for process in [job, *list_workers(job)]:
                    peaks_by_pid[process.pid] = read_peak_memory_kb(process)
            time.sleep(0.1)
        assert job.returncode == 0
        assert len(peaks_by_pid) == 2
        total_peaks.append(sum(peaks_by_pid.values()))
    assert total_peaks[1] <= 1.2 * total_peaks[0]


@pytest.mark.slow
def test_repeatedly_killed_job_resumes_and_matches_a_concurrent_job(tmp_path):
    input_path = tmp_path / "book.txt"
    input_path.write_text("\n\n".join(generate_paragraphs(2000)))
    reference_directory = tmp_path / "reference"
    resumed_directory = tmp_path / "resumed"
    reference_job = start_parse(input_path, "workers=1", "shard_chars=8000", "--out", reference_directory)
    finished_shards = {}
    for shard_count in (3, 20):
        job = start_parse(input_path, f"workers={WORKER_COUNT}", "shard_chars=8000", "--out", resumed_directory)
        wait_for_shards(job, resumed_directory, shard_count)
        job.suspend()
        descendants = job.children(recursive=True)
        workers = list_workers(job)
        ray_home = Path(workers[0].environ()["HOME"])
        assert len(workers) == WORKER_COUNT
        assert {worker.environ()["RAY_AUTH_MODE"] for worker in workers} == {"token"}
        assert ray_home.stat().st_mode & 0o077 == 0
        connections = [connection for process in descendants for connection in process.net_connections()]
        endpoints = [address for connection in connections for address in (connection.laddr, connection.raddr)]
        assert {address.ip.removeprefix("::ffff:") for address in endpoints if address} == {"127.0.0.1"}
        job.kill()
        assert_processes_exit(descendants)
        assert not ray_home.exists()
        finished_shards = get_modification_times(resumed_directory.glob("*.parquet")) | finished_shards

    job = start_parse(input_path, "workers=1", "shard_chars=8000", "--out", resumed_directory)
    wait_for_shards(job, resumed_directory, len(finished_shards) + 2)
    for process in job.children(recursive=True):  # SLURM's time-limit signals must not end Ray under the driver.
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(signal.SIGUSR1)
            process.send_signal(signal.SIGUSR2)
    list_workers(job)[0].send_signal(signal.SIGKILL)
    assert (job.wait(), reference_job.wait()) == (0, 0), job.stderr.read() + reference_job.stderr.read()
    assert finished_shards == get_modification_times(finished_shards)
    assert len(finished_shards) < len(read_manifest(resumed_directory)["shards"])
    assert read_manifest(resumed_directory) == read_manifest(reference_directory)
    assert list(distsyn.read_shards(resumed_directory)) == list(distsyn.read_shards(reference_directory))


@pytest.mark.slow
def test_paragraph_that_kills_its_worker_is_rejected_and_too_many_fail_the_job(tmp_path):
    paragraphs = ["Fine.", "A deadly one.", "Also fine.", "A faulty one.", "Fine again."]
    input_path = tmp_path / "text.txt"
    input_path.write_text("\n\n".join(paragraphs))
    output_directory = tmp_path / "shards"
    program = [sys.executable, "-c", "from tests.support import main; main()"]
    parse_command = [*program, "parse", input_path, "parser.kind=fragile", "device=cpu", "--out", output_directory]
    result = subprocess.run(parse_command, cwd=PROJECT_ROOT, capture_output=True, text=True)
    assert result.returncode == 2
    assert "40.0% of the input" in result.stderr
    assert run_cli(*parse_command[len(program) :], "max_rejected=0.5") == 0
    assert [sentence.reconstruct_text()[0] for sentence in distsyn.read_shards(output_directory)] == paragraphs[::2]
    rejections = read_json_records(output_directory / "rejected.jsonl")
    causes = [(record["offset"], record["reason"].split(": ")[1]) for record in rejections]
    assert causes == [(7, "WorkerDied"), (34, "ValueError")]


@pytest.mark.parametrize(("error", "advises_memory"), [(ValueError("bad weights"), False), (WorkerDied("died"), True)])
def test_load_failure_advises_more_memory_only_if_the_worker_died(error, advises_memory):
    job = create_calibration_job([])
    next(job)
    job.throw(error)
    with pytest.raises(UserError, match=f"cannot load the parser: .*{error}") as exception:
        job.throw(error)
    assert ("memory" in str(exception.value)) == advises_memory
