"""Runs a Python program in a subprocess, and measures its wall-clock time and peak memory."""

import contextlib
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple

import psutil


class ProcessUsage(NamedTuple):
    seconds: float
    peak_gigabytes: float


def _measure_memory_bytes(process: psutil.Process) -> int:
    """Return the memory of `process` and its descendants, with shared pages counted once."""
    total_bytes = 0
    with contextlib.suppress(psutil.Error):
        for member in [process, *process.children(recursive=True)]:
            total_bytes += member.memory_full_info().pss
    return total_bytes


def run_python(*arguments: object) -> ProcessUsage:
    """Run Python with `arguments`. Sampling memory takes time, so its interval grows with the elapsed time."""
    command = [sys.executable, *map(str, arguments)]
    start_time = time.monotonic()
    peak_bytes = 0
    with (
        tempfile.TemporaryFile("w+") as log_file,
        psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=log_file) as process,
    ):
        while process.poll() is None:
            peak_bytes = max(peak_bytes, _measure_memory_bytes(process))
            with contextlib.suppress(psutil.TimeoutExpired):
                process.wait(min(5, 0.05 + (time.monotonic() - start_time) / 20))
        if process.returncode:
            log_file.seek(0)
            raise RuntimeError(f"{command} failed:\n{log_file.read()}")
    return ProcessUsage(time.monotonic() - start_time, peak_bytes / 1e9)
