"""A short job that tests what long runs depend on: all-reduce between the ranks, and requeueing on SLURM's warning."""

import time
from pathlib import Path
from typing import TYPE_CHECKING

from distsyn.console import log
from distsyn.distributed import signals, slurm_job, slurm_queue
from distsyn.distributed.cluster_config import ClusterConfig
from distsyn.distributed.submission import EntryPoint, get_log_path, submit_commands
from distsyn.errors import UserError
from distsyn.storage.atomic import create_temporary_directory, write_text

if TYPE_CHECKING:
    from distsyn.distributed.context import DistributedContext

RESULT_FILENAME = "result.txt"
TIME_LIMIT = "00:10:00"
SIGNAL_TIMEOUT_SECONDS = 60
QUEUE_POLL_INTERVAL_SECONDS = 2
LOG_TAIL_LINE_COUNT = 30
ALL_REDUCE_BYTES = {"cuda": 256 * 2**20, "cpu": 32 * 2**20}  # Large enough that latency is negligible.
ALL_REDUCE_REPETITIONS = 5


def submit_trial_job(cluster: ClusterConfig, shared_directory: Path, main: EntryPoint) -> str:
    """Submit the trial job, wait for it, and return its result. Raises `UserError`, with its log, if it fails.

    Args:
        cluster: The resources to request, apart from the time limit.
        shared_directory: A directory that every node sees, for temporary files.
        main: What the job's tasks call.
    """
    cluster = cluster.model_copy(update={"time": TIME_LIMIT})
    with create_temporary_directory(shared_directory) as directory:
        (job_id,) = submit_commands(cluster, "distsyn-probe", directory, main, [["probe", str(directory)]])
        log.info(f"Waiting for job {job_id}. SLURM usually holds a requeued job for two minutes.")
        try:
            while slurm_queue.get_queue_entries([job_id]):
                time.sleep(QUEUE_POLL_INTERVAL_SECONDS)
        except KeyboardInterrupt:
            slurm_queue.cancel_jobs([job_id])
            raise
        if (directory / RESULT_FILENAME).exists():
            return (directory / RESULT_FILENAME).read_text(encoding="utf-8")
        log_path = get_log_path(directory, job_id)
        if not log_path.exists():
            raise UserError(f"Job {job_id} wrote no log. Check that every node can write to {shared_directory}.")
        log_lines = log_path.read_text(encoding="utf-8", errors="replace").splitlines()
        raise UserError("\n".join([f"Job {job_id} failed. Its log ends:", *log_lines[-LOG_TAIL_LINE_COUNT:]]))


def run_trial_task(directory: Path) -> None:
    """Run one rank of the trial job. The first attempt requeues itself, and the second writes to `directory`."""
    signals.install_handlers()
    from distsyn.distributed.context import join_process_group

    with join_process_group("auto") as distributed:
        world_size = distributed.world_size
        (rank_sum,) = distributed.all_reduce_sum_or_stop(distributed.rank + 1)
        expected_sum = world_size * (world_size + 1) / 2
        if rank_sum != expected_sum:
            raise UserError(f"All-reduce over {world_size} ranks returned {rank_sum}, not {expected_sum}.")
        if not slurm_job.get_restart_count():
            _request_requeue(distributed)

        result = f"{world_size} x {distributed.device.type}: all-reduce, SLURM's warning and requeueing work."
        if world_size > 1:
            result += f"\nAll-reduce bus bandwidth: {_measure_bus_bandwidth(distributed) / 1e9:,.2f} GB/s."
        distributed.run_on_main_rank(lambda: write_text(directory / RESULT_FILENAME, result))


def _request_requeue(distributed: DistributedContext) -> None:
    """Have SLURM send its time-limit warning, and wait for the `StopRequested` that it causes."""
    distributed.run_on_main_rank(
        lambda: slurm_queue.run_slurm_command("scancel", "--signal=USR2", slurm_job.get_job_id())
    )
    for _ in range(SIGNAL_TIMEOUT_SECONDS):
        distributed.all_reduce_sum_or_stop()
        time.sleep(1)
    raise UserError(f"SLURM's warning (SIGUSR2) did not arrive within {SIGNAL_TIMEOUT_SECONDS} s.")


def _measure_bus_bandwidth(distributed: DistributedContext) -> float:
    """Return the bytes per second on each link of a ring all-reduce: the `busbw` of nccl-tests."""
    import torch

    from distsyn.train.throughput import measure_seconds

    buffer = torch.zeros(ALL_REDUCE_BYTES[distributed.device.type] // 4, dtype=torch.float32, device=distributed.device)
    durations = []
    for _ in range(1 + ALL_REDUCE_REPETITIONS):
        distributed.record_collective()
        durations.append(measure_seconds(lambda: torch.distributed.all_reduce(buffer), distributed.device))
    mean_seconds = sum(durations[1:]) / ALL_REDUCE_REPETITIONS  # The first call also opens the connections.
    return buffer.nbytes / mean_seconds * 2 * (distributed.world_size - 1) / distributed.world_size
