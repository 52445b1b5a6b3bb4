"""Runs Ray workers on this machine, on every node of a SLURM step, or on an existing cluster."""

import gc
import os
import re
import secrets
import socket
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, PositiveInt

from distsyn.config.base import OPERATIONAL, Config
from distsyn.distributed import hardware, signals, slurm_job
from distsyn.distributed.hardware import DeviceChoice
from distsyn.distributed.rank_environment import get_rank_info
from distsyn.errors import UserError
from distsyn.storage.atomic import delete_files
from distsyn.storage.json_files import read_json, write_json
from parsing_workers.cluster import (
    JOIN_TIMEOUT_SECONDS,
    Cluster,
    ClusterError,
    connect_to_cluster,
    resolve_existing_cluster,
    start_node,
)
from parsing_workers.placement import NodeResources, assign_gpus, build_cpu_options, reserve_gpus
from parsing_workers.pool import ActorPool, Job
from parsing_workers.privacy import LOOPBACK, get_local_address

WORKERS_PER_GPU = 4  # Much of parsing is Python code, so a single worker would leave its GPU mostly idle.
DRIVER_MEMORY_MB = 1200  # With Ray's own processes.


class RayWorkerConfig(Config):
    workers: Annotated[PositiveInt | None, OPERATIONAL] = Field(
        None,
        description="Number of Ray workers. By default one for each core, limited to four for each GPU and by the "
        "memory of the SLURM allocation.",
    )
    device: DeviceChoice = "auto"
    ray_address: Annotated[str | None, OPERATIONAL] = Field(
        None, pattern=r"^[\w.-]+:\d+$", description="HOST:PORT of a running Ray cluster to use instead of a new one."
    )

    def get_worker_memory_mb(self) -> int:
        """Return the peak memory that one worker is expected to use."""
        return hardware.DEFAULT_WORKER_MEMORY_MB

    def count_worker_cores(self) -> int:
        """Return the cores that this node offers to workers. Unless `workers` is set, memory limits them too."""
        core_count = hardware.count_cores()
        memory_mb = hardware.get_allocated_memory_mb()
        if self.workers or not memory_mb:
            return core_count
        return max(1, min(core_count, (memory_mb - DRIVER_MEMORY_MB) // self.get_worker_memory_mb()))


class Rendezvous:
    """The directory in which the tasks of one SLURM step exchange addresses and Ray's token.

    Every task but the first writes `<rank>.json`, and the first then writes `head.json`. It deletes all of them to
    tell the other tasks to exit.
    """

    DIRECTORY_PREFIX = ".distsyn-rendezvous-"
    HEAD_FILE = "head.json"

    def __init__(self, path: Path) -> None:
        self.path = path

    @classmethod
    def create_in(cls, parent: Path) -> Self:
        path = parent / f"{cls.DIRECTORY_PREFIX}{slurm_job.get_attempt_id()}"
        parent.mkdir(parents=True, exist_ok=True)
        path.mkdir(0o700, exist_ok=True)
        return cls(path)

    def list_files(self) -> list[str]:
        """Return the names of this protocol's files. Unlike `stat`, a listing bypasses the attribute cache of NFS."""
        try:
            return [path.name for path in self.path.iterdir() if re.fullmatch(r"(head|\d+)\.json", path.name)]
        except OSError:
            return []

    def delete_files(self) -> None:
        delete_files(self.path, self.list_files())


def _wait_until(condition: Callable[[], bool], timeout: float = float("inf")) -> bool:
    deadline = time.monotonic() + timeout
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.3)
    return condition()


def run_worker_node(config: RayWorkerConfig, directory: Path) -> None:
    """Add this node to the Ray cluster of the step's first task, until that task finishes.

    Args:
        config: The same settings as the first task has.
        directory: The directory that the first task passes to `RayDriver`.
    """
    rendezvous = Rendezvous.create_in(directory)
    rank_file = f"{get_rank_info().rank}.json"
    write_json(rendezvous.path / rank_file, socket.gethostname())

    def is_driver_finished() -> bool:
        return rank_file not in rendezvous.list_files()

    _wait_until(lambda: rendezvous.HEAD_FILE in rendezvous.list_files() or is_driver_finished())
    if is_driver_finished():
        return
    head = read_json(rendezvous.path / rendezvous.HEAD_FILE)
    ip_address = get_local_address(head["address"].rpartition(":")[0])
    cpu_count = config.count_worker_cores()
    gpu_count = hardware.count_gpus(config.device)
    with _convert_cluster_errors(), start_node(head["token"], cpu_count, gpu_count, ip_address, head["address"]):
        _wait_until(is_driver_finished)


class RayDriver(ExitStack):
    """The context of the task that distributes the work. Ray starts only when `create_pool` is called.

    Args:
        config: The number of workers and where they run.
        directory: A directory that all nodes share, for the rendezvous of a multi-node step.
    """

    def __init__(self, config: RayWorkerConfig, directory: Path) -> None:
        super().__init__()
        self.config = config
        self.directory = directory
        self.task_count = get_rank_info().world_size
        self.gpu_count = 0 if config.ray_address else hardware.count_gpus(config.device)
        self.rendezvous: Rendezvous | None = None

    def __enter__(self) -> Self:
        if self.task_count > 1:
            rendezvous = self.rendezvous = Rendezvous.create_in(self.directory)
            if not _wait_until(lambda: len(rendezvous.list_files()) == self.task_count - 1, JOIN_TIMEOUT_SECONDS):
                rendezvous.delete_files()
                raise UserError(f"Not every node sees {self.directory}. Choose a directory on a shared file system.")
            self.callback(rendezvous.delete_files)
        elif not self.config.ray_address:  # Fail before any input is read.
            local_node = NodeResources("", self.config.count_worker_cores(), self.gpu_count)
            _resolve_worker_count([local_node], self.gpu_count > 0, self.config.workers)
        self.enter_context(_convert_cluster_errors())
        return self

    def remove_stale_rendezvous(self) -> None:
        """Delete the rendezvous files of killed jobs. The caller must hold the lock of `directory`."""
        for path in self.directory.glob(f"{Rendezvous.DIRECTORY_PREFIX}*"):
            is_current = self.rendezvous and path == self.rendezvous.path
            if path.is_dir() and not path.is_symlink() and not is_current:
                Rendezvous(path).delete_files()

    def _start_head_node(self) -> Cluster:
        rendezvous = self.rendezvous
        ip_address = get_local_address(read_json(rendezvous.path / "1.json")) if rendezvous else LOOPBACK
        token = _get_process_token()
        head = self.enter_context(start_node(token, self.config.count_worker_cores(), self.gpu_count, ip_address))
        if rendezvous:
            write_json(rendezvous.path / rendezvous.HEAD_FILE, {"address": head.address, "token": token})
        return head

    def create_pool(self, worker_factory: Callable[[str], Any]) -> ActorPool:
        """Start or join Ray. `worker_factory` is called in each actor, with the name of its torch device."""
        config = self.config
        if config.ray_address:
            nodes = self.enter_context(connect_to_cluster(resolve_existing_cluster(config.ray_address)))
        else:
            nodes = self.enter_context(connect_to_cluster(self._start_head_node(), self.task_count))
        use_gpus = config.device == "cuda" or (config.device == "auto" and any(node.gpu_count for node in nodes))
        worker_count = _resolve_worker_count(nodes, use_gpus, config.workers)
        if use_gpus:
            actor_options = reserve_gpus(assign_gpus(nodes, WORKERS_PER_GPU)[:worker_count])
        else:
            actor_options = build_cpu_options(worker_count)
        return ActorPool(
            partial(_build_worker, worker_factory, "cuda" if use_gpus else "cpu"), actor_options, _poll_signals
        )


class LazyPool:
    """A `Pool` that calls `create_pool`, and so starts Ray, only once it has a job to run."""

    def __init__(self, create_pool: Callable[[], ActorPool]) -> None:
        self.get_pool = cache(create_pool)

    @property
    def worker_count(self) -> int:
        return self.get_pool().worker_count

    def run_jobs[Result](self, jobs: Iterable[Job[Result] | None]) -> Iterator[Result]:
        remaining_jobs = iter(jobs)
        for first_job in remaining_jobs:
            yield from self.get_pool().run_jobs(chain([first_job], remaining_jobs))


@cache
def _get_process_token() -> str:
    """Return the token of every cluster that this process starts. Ray's client caches the first token that it reads."""
    return secrets.token_hex(32)


def _resolve_worker_count(nodes: Sequence[NodeResources], use_gpus: bool, requested_count: int | None) -> int:
    cpu_count = sum(node.cpu_count for node in nodes)
    capacity = len(assign_gpus(nodes, WORKERS_PER_GPU)) if use_gpus else cpu_count
    worker_count = requested_count or max(capacity, 1)
    if worker_count > capacity:
        resources = f"{cpu_count} cores"
        if use_gpus:
            resources += f" and {sum(node.gpu_count for node in nodes)} GPUs"
        raise UserError(
            f"workers={worker_count}, but {resources} can run at most {capacity}. Lower workers, or allocate more."
        )
    return worker_count


def _poll_signals() -> None:
    signals.raise_if_stop_requested(*signals.get_stop_flags())


def configure_worker_process() -> None:
    """Tune a process that distsyn owns for single-threaded inference."""
    hardware.limit_onednn_cache()
    hardware.disable_malloc_trimming()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    import torch

    torch.set_num_threads(1)


def _build_worker(worker_factory: Callable[[str], Any], device: str) -> Any:
    configure_worker_process()
    worker = worker_factory(device)
    gc.freeze()  # Otherwise every full collection traverses all the objects that the libraries have created.
    return worker


@contextmanager
def _convert_cluster_errors() -> Generator[None]:
    try:
        yield
    except ClusterError as error:
        raise UserError(str(error)) from error
