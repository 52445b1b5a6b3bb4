"""Submits commands to SLURM through Submitit."""

import os
import re
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from distsyn.distributed.cluster_config import ClusterConfig
from distsyn.distributed.signals import run_without_submitit_handlers
from distsyn.distributed.slurm_queue import require_slurm_program, run_slurm_command
from distsyn.errors import UserError
from distsyn.storage.fingerprints import compute_fingerprint

type EntryPoint = Callable[[list[str]], None]  # The CLI's `main`, which every task of a job calls.

# srun reads these variables as options. Without them, each task sees all of the job's GPUs on its node, which NCCL
# needs for peer-to-peer transfers. `srun --gpu-bind=none` is no substitute: SLURM 22.05 then leaves
# CUDA_VISIBLE_DEVICES unset, which exposes other jobs' GPUs at sites without device cgroups.
UNBIND_GPUS_COMMAND = "unset SLURM_GPUS_PER_{NODE,TASK} SLURM_{GPU,TRES}_BIND SLURM_NTASKS_PER_GPU SLURM_TRES_PER_TASK"
# Variables that configure SLURM's clients. They do not describe an enclosing job, but `clean_env` removes them too.
_CLIENT_VARIABLE_PATTERN = re.compile(r"SLURM_(CONF|CONF_SERVER|CLUSTERS|JWT)|SBATCH_\w+")


def submit_commands(
    cluster: ClusterConfig, job_name: str, log_directory: Path, main: EntryPoint, commands: list[list[str]]
) -> list[str]:
    """Submit one job per command, as a job array if there are several, and return the job ids.

    Args:
        cluster: The resources of each job.
        job_name: The name that squeue shows.
        log_directory: Where Submitit writes scripts, pickles and logs, each named after its job id.
        main: Called with the command by every task of its job.
        commands: Arguments of `distsyn`.
    """
    require_slurm_program("sbatch")
    from submitit import SlurmExecutor
    from submitit.core.utils import FailedJobError, FailedSubmissionError

    log_directory.mkdir(parents=True, exist_ok=True)
    safe_directory = _get_slurm_safe_path(log_directory)
    if not safe_directory.exists():
        safe_directory.parent.mkdir(parents=True, exist_ok=True)
        safe_directory.symlink_to(log_directory)
    executor = SlurmExecutor(safe_directory)
    executor.update_parameters(**_build_executor_parameters(cluster, job_name))
    try:
        with hide_enclosing_job():
            jobs = executor.map_array(partial(run_without_submitit_handlers, main), commands)
    except (FailedJobError, FailedSubmissionError) as error:
        raise UserError(f"SLURM refused the job. Check the cluster file against sinfo.\n{error}".strip()) from None
    return [job.job_id for job in jobs]


def render_sbatch_script(cluster: ClusterConfig, job_name: str, log_directory: Path, command_count: int) -> str:
    """Return the script that `submit_commands` would pass to sbatch for `command_count` commands."""
    from submitit.slurm.slurm import _make_sbatch_string

    safe_directory = _get_slurm_safe_path(log_directory)
    command = shlex.join([sys.executable, "-u", "-m", "submitit.core._submit", str(safe_directory)])
    array_size = command_count if command_count > 1 else None
    parameters = _build_executor_parameters(cluster, job_name)
    return _make_sbatch_string(command, safe_directory, map_count=array_size, **parameters)


def validate_resources(cluster: ClusterConfig, description: str) -> None:
    """Raise `UserError`, naming `description`, for a request that SLURM would refuse or leave pending forever."""
    options = cluster.get_sbatch_options()
    flags = [f"--{name}" if value is True else f"--{name}={value}" for name, value in options.items()]
    try:
        with hide_enclosing_job():
            run_slurm_command("sbatch", "--test-only", *flags, "--wrap=true")
    except UserError as error:
        raise UserError(f"SLURM cannot run {description}. {error}\nCheck the cluster file against sinfo.") from None


def get_log_path(log_directory: Path, job_id: str) -> Path:
    """Return the log of a submitted job's first task."""
    return log_directory / f"{job_id}_0_log.out"


@contextmanager
def hide_enclosing_job() -> Iterator[None]:
    """Remove the SLURM and rank variables of this process from the environment, so that no new job inherits them."""
    from submitit.helpers import clean_env

    client_variables = {name: value for name, value in os.environ.items() if _CLIENT_VARIABLE_PATTERN.fullmatch(name)}
    with clean_env(extra_names=["DISTSYN_RENDEZVOUS"]):
        os.environ.update(client_variables)
        yield


def _build_executor_parameters(cluster: ClusterConfig, job_name: str) -> dict[str, Any]:
    options = cluster.get_sbatch_options()
    srun_arguments = ["--kill-on-bad-exit=1"]
    if "cpus-per-task" in options:  # Since SLURM 22.05, srun does not inherit it from sbatch.
        srun_arguments.append(f"--cpus-per-task={options['cpus-per-task']}")
    default_options = {"requeue": "no-requeue" not in options, "signal": f"USR2@{cluster.warning_seconds}"}
    return {
        "job_name": re.sub(r"[^\w.-]", "_", job_name),
        "setup": [UNBIND_GPUS_COMMAND, *cluster.setup],
        "stderr_to_stdout": True,
        "wckey": None,
        "srun_args": srun_arguments,
        # Spelled with underscores, these replace Submitit's defaults of the same name.
        "additional_parameters": {
            name.replace("-", "_"): value for name, value in (default_options | options).items() if value
        },
    }


def _get_slurm_safe_path(log_directory: Path) -> Path:
    """Return `log_directory`, or the path for a link to it if SLURM would interpret its % or backslash characters."""
    if not re.search(r"[%\\\r\n]", str(log_directory)):
        return log_directory
    return Path.home() / ".cache/distsyn/slurm" / compute_fingerprint(log_directory)
