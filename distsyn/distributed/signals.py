"""Converts SLURM's time-limit warning, and other stop signals, into flags that stages poll at safe points."""

import signal
from collections.abc import Callable, Sequence
from types import FrameType
from typing import NamedTuple

# The time-limit warning: the scripts in slurm/ request SIGUSR1, and Submitit jobs request SIGUSR2.
REQUEUE_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)
TERMINATION_SIGNALS = (signal.SIGTERM, signal.SIGINT)
STOP_SIGNALS = (*REQUEUE_SIGNALS, *TERMINATION_SIGNALS)
STOPPED_EXIT_CODE = 75  # EX_TEMPFAIL: running the same command again resumes the work.

_received_signals: set[int] = set()


class StopRequested(Exception):
    """Raised at a point from which work can resume, after a stop signal. `requeue` is whether to requeue the job."""

    def __init__(self, requeue: bool) -> None:
        super().__init__(requeue)
        self.requeue = requeue


class StopFlags(NamedTuple):
    """Which kinds of stop signal this process has received."""

    requeue_requested: bool
    termination_requested: bool


def install_handlers(signal_numbers: Sequence[signal.Signals] = STOP_SIGNALS) -> None:
    """Clear the stop flags, and set them when one of `signal_numbers` arrives.

    Call this before slow imports: the default action of each of these signals kills the process.
    """
    _received_signals.clear()
    for signal_number in signal_numbers:
        signal.signal(signal_number, _record_signal)


def _record_signal(signal_number: int, frame: FrameType | None) -> None:
    if signal_number == signal.SIGINT and signal_number in _received_signals:
        raise KeyboardInterrupt
    _received_signals.add(signal_number)


def get_stop_flags() -> StopFlags:
    """Return the kinds of signal received since `install_handlers`."""
    return StopFlags(
        requeue_requested=not _received_signals.isdisjoint(REQUEUE_SIGNALS),
        termination_requested=not _received_signals.isdisjoint(TERMINATION_SIGNALS),
    )


def raise_if_stop_requested(requeue_requested: float, termination_requested: float) -> None:
    """Raise `StopRequested` if either flag, or its sum over ranks, is nonzero."""
    if requeue_requested or termination_requested:
        raise StopRequested(requeue=not termination_requested)  # A job that scancel ended must not be requeued.


def run_without_submitit_handlers(main: Callable[[list[str]], None], arguments: list[str]) -> None:
    """Replace every signal handler that Submitit installs in a job, then call `main(arguments)`.

    Submitit ignores SIGTERM and SIGCONT. On SIGUSR2 it requeues the job or fails it without waiting for a checkpoint.
    """
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGCONT, signal.SIG_DFL)
    install_handlers(REQUEUE_SIGNALS)
    main(arguments)
