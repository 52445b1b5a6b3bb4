"""Log messages and progress on standard error: a live progress bar on a terminal, plain lines anywhere else."""

import logging
import sys
import time
from collections.abc import Callable, Generator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn

log = logging.getLogger("distsyn")
PROGRESS_LOG_INTERVAL_SECONDS = 30

_formatter = logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S")
_console = Console(stderr=True)


class ProgressRecord(NamedTuple):
    """One update of `track_progress`. `eta_seconds` is None until the rate is known."""

    description: str
    completed: float
    total: float
    eta_seconds: float | None = None
    unit: str | None = None

    def format_position(self) -> str:
        """Return "step 12/100" if there is a unit, and otherwise "Parsing: 37%"."""
        if self.unit:
            return f"{self.unit} {self.completed:.0f}/{self.total:.0f}"
        return f"{self.description}: {self.completed / self.total if self.total else 1:.0%}"

    def format_eta(self) -> str:
        """Return the remaining time as "0:01:23", or "" if it is unknown."""
        return "" if self.eta_seconds is None else str(timedelta(seconds=round(self.eta_seconds)))


_progress_subscribers: list[Callable[[ProgressRecord], None]] = []


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if _console.file.isatty():
            _console.out(record.getMessage(), highlight=False)  # rich prints this above any live progress bar.
        else:
            print(_formatter.format(record), file=sys.stderr, flush=True)


def configure_logging() -> None:
    """Send messages of level INFO and above to standard error."""
    log.handlers = [_StderrHandler()]
    log.setLevel(logging.INFO)
    log.propagate = False


@contextmanager
def log_to_file(path: Path) -> Generator[None]:
    """Also append every message to `path`."""
    handler = logging.FileHandler(path, encoding="utf-8")
    handler.setFormatter(_formatter)
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        handler.close()


def estimate_remaining_time(elapsed_seconds: float, completed: float, remaining: float) -> timedelta:
    """Extrapolate the time for `remaining` units of work from `elapsed_seconds` for `completed` units."""
    return timedelta(seconds=round(elapsed_seconds / completed * remaining))


@contextmanager
def subscribe_to_progress(subscriber: Callable[[ProgressRecord], None]) -> Generator[None]:
    """Call `subscriber` with every update of `track_progress` in this process."""
    _progress_subscribers.append(subscriber)
    try:
        yield
    finally:
        _progress_subscribers.remove(subscriber)


@contextmanager
def track_progress(
    description: str, total: float, *, log_lines: bool = True, unit: str | None = None
) -> Generator[Callable[..., None]]:
    """Show and publish the progress of a long operation.

    Args:
        description: The progress bar's label.
        total: The amount of work.
        log_lines: Whether to log the progress periodically when standard error is not a terminal.
        unit: What `total` counts, such as "step". Without one, progress is reported as a percentage.

    Yields:
        `update(completed, resumed_from=0)`. `resumed_from` is the part of `completed` that an earlier attempt did.
    """
    is_live = _console.file.isatty() and log.isEnabledFor(logging.INFO)
    columns = ("{task.description}", BarColumn(), TaskProgressColumn(), "{task.fields[eta]}")
    start_time = time.monotonic()
    last_log_time = start_time
    with Progress(*columns, console=_console, transient=True, redirect_stdout=False, disable=not is_live) as bar:
        task_id = bar.add_task(description, total=total, eta="")

        def update_progress(completed: float, resumed_from: float = 0) -> None:
            nonlocal last_log_time
            now = time.monotonic()
            eta_seconds = None
            if completed > resumed_from:
                eta = estimate_remaining_time(now - start_time, completed - resumed_from, total - completed)
                eta_seconds = eta.total_seconds()
            record = ProgressRecord(description, completed, total, eta_seconds, unit)
            for subscriber in _progress_subscribers:
                subscriber(record)

            eta_label = "" if eta_seconds is None else f"ETA {record.format_eta()}"
            if is_live:
                bar.update(task_id, completed=completed, eta=eta_label)
            elif log_lines and completed < total and now - last_log_time > PROGRESS_LOG_INTERVAL_SECONDS:
                log.info(f"{record.format_position()} {eta_label}")
                last_log_time = now

        yield update_progress
