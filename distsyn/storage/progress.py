"""The progress file, which a running stage writes and `distsyn status` reads."""

import json
import time
from collections.abc import Generator
from contextlib import contextmanager, suppress
from pathlib import Path

from distsyn.console import ProgressRecord, subscribe_to_progress
from distsyn.storage.temporaries import build_temporary_path

WRITE_INTERVAL_SECONDS = 2.0


@contextmanager
def record_progress(path: Path) -> Generator[None]:
    """Keep the latest update of `track_progress` in `path`. Writes are throttled, and the last is made on exit."""
    pending_record: ProgressRecord | None = None
    next_write_time = 0.0

    def handle_update(record: ProgressRecord) -> None:
        nonlocal pending_record, next_write_time
        pending_record = record
        if time.monotonic() >= next_write_time:
            _write_record(path, record)
            pending_record = None
            next_write_time = time.monotonic() + WRITE_INTERVAL_SECONDS

    try:
        with subscribe_to_progress(handle_update):
            yield
    finally:
        if pending_record:
            _write_record(path, pending_record)


def read_progress(path: Path) -> ProgressRecord | None:
    """Return the record in `path`, or None if there is no readable one."""
    try:
        return ProgressRecord(**json.loads(path.read_bytes()))
    except OSError, TypeError, ValueError:
        return None


def _write_record(path: Path, record: ProgressRecord) -> None:
    """Replace `path` without fsync, which would stall the training loop. A failure must not stop the job."""
    temporary_path = build_temporary_path(path)
    with suppress(OSError):
        try:
            temporary_path.write_text(json.dumps(record._asdict(), default=float), encoding="utf-8")
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)
