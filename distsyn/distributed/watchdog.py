"""Ends a job whose ranks wait for one that does not arrive, and names that rank."""

import os
import socket
import threading
import time
from typing import NamedTuple, Self

import torch.distributed as dist

from distsyn.console import log

MAX_POLL_INTERVAL_SECONDS = 10
STORE_TIMEOUT_SECONDS = 30


class _RankProgress(NamedTuple):
    collective_count: int
    hostname: str


class HangWatchdog:
    """A context manager whose thread publishes how many collective operations this rank has entered.

    All ranks enter the same sequence of collectives. If this rank's count is unchanged for `timeout_seconds`, the ranks
    with the lowest count are the ones that it waits for. The thread logs them and ends the process, because a main
    thread that is blocked in NCCL or CUDA cannot raise an exception. If all counts are equal, no rank is missing, and
    only the backend's timeout applies.

    Args:
        store: The rendezvous store. Rank 0 hosts it if it is a TCPStore.
        rank: This process's rank.
        world_size: The number of ranks.
        timeout_seconds: How long to wait for another rank.
    """

    def __init__(self, store: dist.Store, rank: int, world_size: int, timeout_seconds: float) -> None:
        self.collective_count = 0
        self.rank = rank
        self.world_size = world_size
        self.timeout_seconds = timeout_seconds
        self._store = dist.PrefixStore("watchdog", store)
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._monitor_progress, name="hang-watchdog", daemon=True)

    def __enter__(self) -> Self:
        self._publish_progress(0)
        self._thread.start()
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._stop_event.set()
        self._thread.join()

    def _publish_progress(self, collective_count: int) -> None:
        self._store.set(str(self.rank), f"{collective_count} {socket.gethostname()}")

    def _monitor_progress(self) -> None:
        published_count = 0
        last_progress_time = time.monotonic()
        while not self._stop_event.wait(min(self.timeout_seconds / 10, MAX_POLL_INTERVAL_SECONDS)):
            if self.collective_count != published_count:
                published_count = self.collective_count
                last_progress_time = time.monotonic()
                try:
                    self._publish_progress(published_count)
                except dist.DistError:
                    continue  # Rank 0 has exited. If this rank then blocks, the timeout reports it.
            elif time.monotonic() - last_progress_time > self.timeout_seconds:
                self._exit_if_ranks_are_missing(published_count)

    def _exit_if_ranks_are_missing(self, local_count: int) -> None:
        rank_progress = self._read_rank_progress()
        if rank_progress:
            lowest_count = min(progress.collective_count for progress in rank_progress)
            if lowest_count == local_count:
                return
            missing_ranks = ", ".join(
                f"rank {rank} on {progress.hostname}"
                for rank, progress in enumerate(rank_progress)
                if progress.collective_count == lowest_count
            )
        else:
            missing_ranks = "rank 0, whose rendezvous store does not respond"
        if self.collective_count != local_count:  # The wait ended while the store was being read.
            return
        log.error(
            f"Timeout: rank {self.rank} waited {self.timeout_seconds:g} s for {missing_ranks}. Check that node and its "
            "log, then run the same command to resume from the last checkpoint. If the rank is only slow, raise "
            "DISTSYN_TIMEOUT_SECONDS."
        )
        os._exit(1)

    def _read_rank_progress(self) -> list[_RankProgress]:
        """Return an empty list if the store does not respond. A read from a frozen host never times out by itself."""
        rank_progress: list[_RankProgress] = []

        def read_store() -> None:
            try:
                entries = self._store.multi_get([str(rank) for rank in range(self.world_size)])
            except dist.DistError:
                return
            fields = [entry.decode().split(maxsplit=1) for entry in entries]
            rank_progress.extend([_RankProgress(int(count), hostname) for count, hostname in fields])

        reader = threading.Thread(target=read_store, daemon=True)
        reader.start()
        reader.join(min(self.timeout_seconds, STORE_TIMEOUT_SECONDS))
        return list(rank_progress)
