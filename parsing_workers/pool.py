"""Streams jobs through a pool of actors."""

import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from itertools import islice
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, Protocol

from parsing_workers.actor import Actor, WorkerCall, apply_call
from parsing_workers.cluster import ClusterError
from parsing_workers.placement import ActorOptions

PLACEMENT_TIMEOUT_SECONDS = 300
MAX_START_ATTEMPTS = 3
JOB_POLL_SECONDS = 0.05

# A job runs in the driver. It yields calls to apply to a worker, and receives each call's result or exception.
type Job[Result] = Generator[WorkerCall, Any, Result]


class WorkerDied(Exception):
    """An actor died during a call. The job continues on another actor."""


class Pool(Protocol):
    @property
    def worker_count(self) -> int: ...

    def run_jobs[Result](self, jobs: Iterable[Job[Result] | None]) -> Iterator[Result]:
        """Yield each job's result as it finishes. At most `worker_count` jobs are in memory at a time.

        `jobs` yields None if its next job depends on one that is running. It is then polled.
        """


class InProcessPool:
    """Runs jobs one by one in this process, on `worker`. It is for work that takes less time than starting Ray."""

    worker_count = 1

    def __init__(self, worker: Any = None) -> None:
        self.worker = worker

    def run_jobs[Result](self, jobs: Iterable[Job[Result] | None]) -> Iterator[Result]:
        return map(self._run_job, filter(None, jobs))

    def _run_job[Result](self, job: Job[Result]) -> Result:
        try:
            call = next(job)
            while True:
                try:
                    value = apply_call(call, lambda: self.worker)
                except Exception as error:
                    call = job.throw(error)
                else:
                    call = job.send(value)
        except StopIteration as stop:
            return stop.value


class _Slot(NamedTuple):
    """The resources for one actor at a time."""

    options: ActorOptions
    failed_start_count: int = 0


class _PlacedActor(NamedTuple):
    handle: Any
    slot: _Slot
    node_id: str = ""  # Known once the actor has started.


class ActorPool:
    """Starts actors on demand, and sends calls only to those that are running.

    An actor that Ray cannot place, for example because its node was lost, therefore blocks no job.

    Args:
        worker_factory: Builds the object to which calls are applied, once in each actor.
        actor_options: The Ray options of each actor.
        poll: Called at least once a second. It may raise to abandon the jobs.
        placement_timeout: How many seconds calls may wait while no actor is running, before `ClusterError` is raised.
    """

    def __init__(
        self,
        worker_factory: Callable[[], Any],
        actor_options: Sequence[ActorOptions],
        poll: Callable[[], None] = lambda: None,
        placement_timeout: float = PLACEMENT_TIMEOUT_SECONDS,
    ) -> None:
        import ray

        self.worker_count = len(actor_options)
        self._actor_class: Any = ray.remote(enable_task_events=False)(Actor)  # Only the dashboard reads them.
        self._worker_factory = worker_factory
        self._poll = poll
        self._placement_timeout = placement_timeout
        self._free_slots = deque(map(_Slot, actor_options))
        self._starting: dict[Future[str], _PlacedActor] = {}  # By the result of `confirm_placement`.
        # `ray.wait` would take time in proportion to the number of actors for each finished call.
        self._finished: SimpleQueue[Future[Any]] = SimpleQueue()
        self._idle: list[_PlacedActor] = []
        self._start_error: Exception | None = None

    def start_actors(self, count: int) -> None:
        """Start up to `count` actors and have them build their workers, without waiting."""
        while self._free_slots and len(self._starting) + len(self._idle) < count:
            self._start_actor().apply_call.remote(bool)

    def _start_actor(self) -> Any:
        slot = self._free_slots.popleft()
        handle = self._actor_class.options(**slot.options).remote(self._worker_factory)
        self._confirm_actor(_PlacedActor(handle, slot))
        return handle

    def _confirm_actor(self, actor: _PlacedActor) -> None:
        """Send no calls to `actor` until it has responded."""
        self._starting[self._watch_result(actor.handle.confirm_placement.remote())] = actor

    def _watch_result(self, reference: Any) -> Future[Any]:
        future = reference.future()
        future.add_done_callback(self._finished.put)
        return future

    def run_jobs[Result](self, jobs: Iterable[Job[Result] | None]) -> Iterator[Result]:
        """See `Pool.run_jobs`."""
        remaining_jobs = iter(jobs)
        queued: deque[tuple[Job[Result], WorkerCall]] = deque()
        running: dict[Future[Any], tuple[Job[Result], _PlacedActor]] = {}

        def advance_job(job: Job[Result], value: Any = None, error: BaseException | None = None) -> Iterator[Result]:
            try:
                queued.append((job, job.throw(error) if error else job.send(value)))
            except StopIteration as stop:
                yield stop.value

        stall_start_time = None
        while True:
            new_jobs = []
            is_polling = False
            for next_job in islice(remaining_jobs, self.worker_count - len(queued) - len(running)):
                if next_job is None:
                    is_polling = True
                    break
                new_jobs.append(next_job)
            if not (new_jobs or queued or running or is_polling):
                return
            for job in new_jobs:
                yield from advance_job(job)
            while queued and self._idle:
                job, call = queued.popleft()
                actor = self._idle.pop()
                running[self._watch_result(actor.handle.apply_call.remote(call))] = (job, actor)

            is_stalled = bool(queued) and not running
            # Measured from here, because `jobs` may take minutes to produce a job while it skips finished work.
            stall_start_time = (stall_start_time or time.monotonic()) if is_stalled else None
            stalled_seconds = time.monotonic() - stall_start_time if stall_start_time else 0
            # The slots that were tried first may be unplaceable, so a long wait starts the others too.
            is_slow = stalled_seconds > self._placement_timeout / 10
            while self._free_slots and (is_slow or len(self._starting) < len(queued)):
                self._start_actor()
            if is_stalled and (not self._starting or stalled_seconds > self._placement_timeout):
                raise self._build_placement_error()

            future = None
            if queued or running:
                with suppress(Empty):
                    future = self._finished.get(timeout=JOB_POLL_SECONDS if is_polling else 1)
            self._poll()
            if future in self._starting:
                self._finish_start(future)
            elif future in running:
                job, actor = running.pop(future)
                yield from advance_job(job, *self._finish_call(future, actor))

    def _finish_start(self, future: Future[str]) -> None:
        import ray

        actor = self._starting.pop(future)
        try:
            node_id = future.result()
        except ray.exceptions.RayError as error:
            ray.kill(actor.handle)
            self._start_error = error
            failed_start_count = actor.slot.failed_start_count + 1
            if failed_start_count < MAX_START_ATTEMPTS:
                self._free_slots.append(actor.slot._replace(failed_start_count=failed_start_count))
        else:
            self._idle.append(actor._replace(node_id=node_id))

    def _finish_call(self, future: Future[Any], actor: _PlacedActor) -> tuple[Any, BaseException | None]:
        """Return the result and the exception of a completed call, and release its actor."""
        import ray

        value = None
        error = None
        try:
            value = future.result()
        except ray.exceptions.RayTaskError as task_error:
            error = task_error.cause
        except ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError:
            error = WorkerDied("the worker process died")
            # If the whole node was lost, retries on its other actors would fail too, and implicate the job's input.
            for sibling in self._idle:
                if sibling.node_id == actor.node_id:
                    self._confirm_actor(sibling)
            self._idle = [sibling for sibling in self._idle if sibling.node_id != actor.node_id]
        # After most CUDA errors a process cannot use its GPU again, and after any it keeps the memory it allocated.
        if isinstance(error, WorkerDied) or (error and actor.slot.options.get("num_gpus")):
            ray.kill(actor.handle)
            self._free_slots.append(_Slot(actor.slot.options))
        else:
            self._idle.append(actor)
        return value, error

    def _build_placement_error(self) -> ClusterError:
        if not self._starting:
            return ClusterError(f"No Ray worker could start. The last error was: {self._start_error}")
        return ClusterError(
            f"Ray could not place any of {len(self._starting)} workers in {self._placement_timeout:.0f} s: their nodes "
            "were lost, or other jobs hold the CPUs or GPUs. Run the same command again to resume."
        )
