"""Queries and controls the SLURM queue from a login node. Nothing here requires accounting (sacct)."""

import re
import shutil
import subprocess
from collections.abc import Collection
from typing import NamedTuple

from distsyn.errors import UserError


class QueueEntry(NamedTuple):
    """A job's state and reason code, as squeue prints them."""

    state: str
    reason: str


def require_slurm_program(program: str) -> None:
    """Raise `UserError` unless `program` is on PATH."""
    if not shutil.which(program):
        raise UserError(f"SLURM's {program} is not on PATH. Run this command on the cluster's login node.")


def run_slurm_command(program: str, *arguments: str) -> str:
    """Run a SLURM client program and return its standard output. Raises `UserError` if it is missing or fails."""
    require_slurm_program(program)
    result = subprocess.run([program, *arguments], capture_output=True, text=True, stdin=subprocess.DEVNULL)
    if result.returncode:
        raise UserError(f"{program} failed: {' '.join(result.stderr.split())}")
    return result.stdout


def get_queue_entries(job_ids: Collection[str]) -> dict[str, QueueEntry]:
    """Return the entries of those `job_ids` that are still pending or running, by job id."""
    if not job_ids or not shutil.which("squeue"):
        return {}
    listing = run_slurm_command("squeue", "--me", "--array", "--noheader", "--format=%i %T %r")
    rows = (line.split(maxsplit=2) for line in listing.splitlines())
    return {job_id: QueueEntry(state, reason) for job_id, state, reason in rows if job_id in job_ids}


def get_final_state(job_id: str) -> str | None:
    """Return how a job ended, such as TIMEOUT or OUT_OF_MEMORY, or None if accounting cannot tell."""
    try:
        listing = run_slurm_command(
            "sacct", f"--jobs={job_id}", "--allocations", "--noheader", "--parsable2", "--format=State"
        )
    except UserError:
        return None
    return listing.strip().rpartition("\n")[2] or None


def cancel_jobs(job_ids: Collection[str]) -> None:
    """Cancel jobs in reverse order of submission, so that none starts because its dependency ended."""
    if job_ids:
        run_slurm_command("scancel", *reversed(list(job_ids)))


def get_max_array_size() -> int:
    """Return the largest number of tasks that the site allows in a job array."""
    match = re.search(r"MaxArraySize\s*=\s*(\d+)", run_slurm_command("scontrol", "show", "config"))
    return max(1, int(match[1])) if match else 1
