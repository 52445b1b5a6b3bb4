"""Fails a job that SLURM restarts repeatedly without it saving any work."""

from pathlib import Path

from distsyn.distributed import slurm_job
from distsyn.errors import UserError
from distsyn.storage.json_files import read_json, write_json

RESTART_RECORD_FILENAME = ".restarts.json"
MAX_IDLE_RESTARTS = 3


def check_restart_progress(output_directory: Path, saved_work_count: int) -> None:
    """Record a restart, and raise `UserError` after `MAX_IDLE_RESTARTS` consecutive attempts that saved nothing.

    Args:
        output_directory: Where the record is stored.
        saved_work_count: The stage's `count_saved_work` at the start of this attempt.
    """
    record_path = output_directory / RESTART_RECORD_FILENAME
    job_id = slurm_job.get_job_id()
    progress = [job_id, saved_work_count]
    idle_count = 0
    if record_path.exists():
        previous_record = read_json(record_path)
        if not isinstance(previous_record, dict) or previous_record.keys() != {"progress", "idle"}:
            raise UserError(f"{record_path} would be overwritten, and distsyn did not write it. Move it.")
        if previous_record["progress"] == progress:
            idle_count = previous_record["idle"] + 1
    write_json(record_path, {"progress": progress, "idle": idle_count})
    if idle_count >= MAX_IDLE_RESTARTS:
        raise UserError(
            f"Job {job_id} has run {idle_count} times in a row without saving any progress, so it is not requeued. Its "
            "time limit must cover start-up, some work and SLURM's warning period. Raise the limit, and resubmit."
        )
