"""`distsyn status` and `distsyn cancel`."""

import os
import signal
import socket
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from distsyn.console import log
from distsyn.distributed import slurm_queue
from distsyn.errors import UserError
from distsyn.stages.job_status import JobStatus
from distsyn.storage.formats.pipeline_directory import PipelineDirectory

COLUMN_TITLES = ("Job", "State", "Progress", "ETA", "Requeues", "")


def format_status_table(statuses: Sequence[JobStatus]) -> str:
    """Return one aligned line per job, followed by the number of jobs in each state."""
    rows: list[Sequence[str]] = [COLUMN_TITLES]
    for status in statuses:
        note = " ".join(status.note.split())
        rows.append((status.job, status.state, status.progress, status.eta, str(status.requeues or ""), note))
    column_widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, column_widths, strict=True)).rstrip() for row in rows]
    state_counts = Counter(status.state for status in statuses)
    return "\n".join([*lines, ", ".join(f"{count} {state}" for state, count in state_counts.items())])


def cancel_pipeline(directory: Path) -> None:
    """Cancel the SLURM jobs of the pipeline in `directory`, or send SIGTERM to the process that runs it."""
    pipeline = PipelineDirectory(directory)
    pipeline.read_manifest()
    queued_ids = list(slurm_queue.get_queue_entries(list(pipeline.read_slurm_ids().values())))
    driver = pipeline.read_driver()
    if queued_ids:
        slurm_queue.cancel_jobs(queued_ids)
    elif not driver:
        log.info(f"{directory} has no pending or running job.")
        return
    elif driver.host == socket.gethostname():
        os.kill(driver.pid, signal.SIGTERM)
    else:
        raise UserError(f"{directory} is running on {driver.host}. Run this command on that host.")
    log.info("Signalled the jobs to stop. Run the pipeline's command again to resume them.")
