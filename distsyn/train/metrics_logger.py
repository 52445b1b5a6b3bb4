"""Writes profiler traces, and metrics to metrics.jsonl and TensorBoard (once per step, even across restarts)."""

import json
import os
import statistics
import time
from pathlib import Path
from typing import Any

import torch
from torch.utils.tensorboard import FileWriter, SummaryWriter
from torch.utils.tensorboard.summary import hparams, scalar

from distsyn.distributed.context import DistributedContext
from distsyn.storage.formats.run_directory import RunDirectory
from distsyn.train.throughput import RANK_METRIC_PREFIX

PROFILER_SKIPPED_STEPS = 10  # The first steps include compilation.
_OPTIMIZATION_METRICS = ("loss", "lr", "grad_norm")


def _get_tensorboard_tag(metric_name: str) -> str:
    if metric_name.startswith("dev_"):
        return metric_name.replace("_", "/", 1)
    if metric_name.startswith(RANK_METRIC_PREFIX):
        return metric_name
    return f"train/{metric_name}" if metric_name in _OPTIMIZATION_METRICS else f"speed/{metric_name}"


def write_hparams(run_directory: Path, hyperparameters: dict[str, Any], results: dict[str, dict[str, float]]) -> None:
    """Add a finished run to TensorBoard's HParams tab.

    Args:
        run_directory: The run's output directory.
        hyperparameters: Config values by dotted key.
        results: Final metrics by split.
    """
    final_metrics = {
        f"final/{split}_{name}": value
        for split, metrics in results.items()
        for name, value in metrics.items()
        if "/" not in name
    }
    scalar_hyperparameters = {
        name: value if isinstance(value, str | int | float) else json.dumps(value)
        for name, value in hyperparameters.items()
    }
    # Without the experiment summary, TensorBoard collects the columns from all runs.
    _, *session_summaries = hparams(scalar_hyperparameters, final_metrics)
    writer = FileWriter(str(RunDirectory(run_directory).tensorboard_path), filename_suffix=".hparams")
    for summary in session_summaries:
        writer.add_summary(summary)
    for name, value in final_metrics.items():
        writer.add_summary(scalar(name, value))
    writer.close()


def format_log_fields(metrics: dict[str, float], dev_metrics: dict[str, float], eta: str) -> str:
    """Format the training `metrics`, the remaining time `eta` and any `dev_metrics` for one log line."""
    fields = [f"loss {metrics['loss']:.4f}", f"{metrics['tokens_per_second']:,.0f} tokens/s"]
    if "mfu" in metrics:
        fields.append(f"MFU {metrics['mfu']:.1%}")
    seconds_by_rank = {
        name.removeprefix(RANK_METRIC_PREFIX): seconds
        for name, seconds in metrics.items()
        if name.startswith(RANK_METRIC_PREFIX)
    }
    if seconds_by_rank:
        slowest_rank = max(seconds_by_rank, key=seconds_by_rank.__getitem__)
        median_seconds = statistics.median(seconds_by_rank.values())
        fields.append(
            f"slowest rank {slowest_rank}: {1000 * seconds_by_rank[slowest_rank]:,.0f} ms "
            f"(median {1000 * median_seconds:,.0f})"
        )
    fields.append(f"ETA {eta}")
    for name, value in dev_metrics.items():
        if isinstance(value, float) and "/" not in name:
            fields.append(f"dev {name} {value:.4f}")
    return "  ".join(fields)


def create_profiler(
    run: RunDirectory, distributed: DistributedContext, profiled_steps: int, remaining_steps: int
) -> torch.profiler.profile:
    """Return a profiler that writes one Chrome trace for this rank. Call its `step` after each optimizer step.

    Args:
        run: The run, in whose TensorBoard directory the trace is written.
        distributed: Supplies the rank and the device.
        profiled_steps: The number of steps to record.
        remaining_steps: The number of steps left in the run. A short run skips fewer steps before recording.
    """
    skipped_steps = max(0, min(PROFILER_SKIPPED_STEPS, remaining_steps - profiled_steps))
    warmup_steps = min(skipped_steps, 1)
    activities = [torch.profiler.ProfilerActivity.CPU]
    if distributed.device.type == "cuda":
        activities.append(torch.profiler.ProfilerActivity.CUDA)
    return torch.profiler.profile(
        activities=activities,
        schedule=torch.profiler.schedule(
            wait=skipped_steps - warmup_steps, warmup=warmup_steps, active=profiled_steps, repeat=1
        ),
        on_trace_ready=torch.profiler.tensorboard_trace_handler(str(run.tensorboard_path), f"rank-{distributed.rank}"),
    )


def _wait_for_new_timestamp(tensorboard_directory: Path) -> None:
    """TensorBoard orders event files by the second in their names, so a new file needs a later one."""
    timestamps = [int(path.name.split(".")[3]) for path in tensorboard_directory.glob("events.out.tfevents.[0-9]*")]
    remaining_seconds = max(timestamps, default=0) + 1 - time.time()
    time.sleep(min(max(remaining_seconds, 0), 1))


class MetricsLogger:
    """Appends metrics, after discarding those that an earlier attempt logged after its last checkpoint.

    Args:
        run: The run to write to.
        purge_step: The first step whose TensorBoard events are discarded.
        retained_bytes: The length of metrics.jsonl when the checkpoint was saved.
    """

    def __init__(self, run: RunDirectory, purge_step: int, retained_bytes: int) -> None:
        self._metrics_file = run.metrics_path.open("ab", buffering=0)
        self._byte_count = self._metrics_file.truncate(min(retained_bytes, self._metrics_file.tell()))
        _wait_for_new_timestamp(run.tensorboard_path)
        self._summary_writer = SummaryWriter(str(run.tensorboard_path), purge_step=purge_step, flush_secs=5)

    def write_metrics(self, step: int, metrics: dict[str, float]) -> None:
        """Append `metrics` for `step`."""
        self._byte_count += self._metrics_file.write(json.dumps({"step": step, **metrics}).encode() + b"\n")
        for name, value in metrics.items():
            if isinstance(value, float):  # Integers are example counts, which are constant.
                self._summary_writer.add_scalar(_get_tensorboard_tag(name), value, step)

    def sync_to_disk(self) -> int:
        """Flush both outputs, and return the length of metrics.jsonl in bytes."""
        self._summary_writer.flush()
        os.fsync(self._metrics_file.fileno())
        return self._byte_count

    def close(self) -> None:
        """Close both outputs."""
        self._metrics_file.close()
        self._summary_writer.close()
