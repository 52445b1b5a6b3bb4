"""Reads the environment of the current SLURM job, and requeues the job."""

import os
import subprocess
import zlib

from distsyn.console import log

RENDEZVOUS_PORTS = range(15000, 30000)  # Below Linux's ephemeral port range.


def is_inside_job() -> bool:
    """Whether this process runs in a SLURM allocation."""
    return "SLURM_JOB_ID" in os.environ


def get_job_id() -> str:
    """Return the ID that selects only this job. The last job of an array has the ID of the entire array."""
    if array_id := os.environ.get("SLURM_ARRAY_JOB_ID"):
        return f"{array_id}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ["SLURM_JOB_ID"]


def get_restart_count() -> int:
    """Return the number of times that this job was requeued."""
    return int(os.environ.get("SLURM_RESTART_COUNT", 0))


def get_step_task_count() -> int:
    """Return the number of srun tasks that run this command.

    It is 1 in a batch script's shell regardless of SLURM_NTASKS, and 1 for a command typed in `srun --pty bash`.
    """
    if _is_interactive_command():
        return 1
    return int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))


def _is_interactive_command() -> bool:
    """Only task 0 of `srun --pty` has the terminal, and an interactive shell gives each command a new process group.

    In `srun --pty distsyn ...`, and in an srun started from that shell, task 0 leads the command's process group.
    """
    if "SLURM_PTY_PORT" not in os.environ or os.environ.get("SLURM_PROCID", "0") != "0":
        return False
    return os.environ.get("SLURM_TASK_PID") != str(os.getpgrp())


def get_attempt_id() -> str:
    """Return an ID that all tasks of this job step share, and that changes when the job is requeued."""
    return ".".join(os.environ.get(f"SLURM_{name}", "0") for name in ("JOB_ID", "STEP_ID", "RESTART_COUNT"))


def get_step_rendezvous_url() -> str:
    """Return a TCP address on the step's first node. The port depends on the job, so jobs can share a node."""
    command = ["scontrol", "show", "hostnames", os.environ["SLURM_STEP_NODELIST"]]
    first_hostname = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()[0]
    default_port = RENDEZVOUS_PORTS[zlib.crc32(get_attempt_id().encode()) % len(RENDEZVOUS_PORTS)]
    return f"tcp://{os.environ.get('MASTER_ADDR', first_hostname)}:{os.environ.get('MASTER_PORT') or default_port}"


def requeue_job() -> None:
    """Ask SLURM to run this job again. A refusal is logged and not raised."""
    job_id = get_job_id()
    log.info(f"Requeueing job {job_id}.")
    result = subprocess.run(["scontrol", "requeue", job_id], capture_output=True, text=True)
    if result.returncode:
        log.info(f"SLURM refused: {result.stderr.strip()}. Submit the same command again to resume.")
