"""Applies calls to the workers of a pool, and streams their results in an order that is independent of the pool."""

from collections.abc import Iterable, Iterator
from typing import Any

from distsyn.distributed.workers.retries import try_call_with_retry
from distsyn.errors import UserError
from parsing_workers.actor import WorkerCall
from parsing_workers.pool import Job, Pool


def run_indexed_call(index: int, call: WorkerCall, description: str) -> Job[tuple[int, Any]]:
    """Return `index` and the result of `call`. If it fails twice, raise `UserError` with `description`."""
    result, error = yield from try_call_with_retry(call)
    if error:
        raise UserError(f"{description} failed twice: {error.rstrip('.')}. Retry with fewer workers or more memory.")
    return index, result


def restore_order[Result](indexed_results: Iterable[tuple[int, Result]]) -> Iterator[Result]:
    """Yield the results with the indices 0, 1, ..., each as soon as all earlier ones have arrived."""
    pending_results = {}
    next_index = 0
    for index, result in indexed_results:
        pending_results[index] = result
        while next_index in pending_results:
            yield pending_results.pop(next_index)
            next_index += 1


def map_calls(pool: Pool, calls: Iterable[WorkerCall], description: str) -> Iterator[Any]:
    """Yield the result of each of `calls`, in order. `description` names the work in an error message."""
    return restore_order(pool.run_jobs(run_indexed_call(index, call, description) for index, call in enumerate(calls)))
