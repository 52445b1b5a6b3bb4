"""Worker calls that return their failure, including the worker's death, instead of raising it."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from distsyn.errors import UserError
from parsing_workers.actor import FunctionCall, WorkerCall
from parsing_workers.pool import Job, Pool


class CallOutcome(NamedTuple):
    result: Any
    error: str | None  # The exception's type and message, if the call failed.


def try_call(call: WorkerCall) -> Job[CallOutcome]:
    """Apply `call` to a worker. `UserError` and `OSError` propagate, because a retry cannot fix them."""
    try:
        result = yield call
    except UserError, OSError:
        raise
    except Exception as error:
        return CallOutcome(None, f"{type(error).__name__}: {error}")
    return CallOutcome(result, None)


def try_call_with_retry(call: WorkerCall) -> Job[CallOutcome]:
    """Like `try_call`, with a second attempt if the first fails."""
    outcome = yield from try_call(call)
    if outcome.error:
        outcome = yield from try_call(call)
    return outcome


def call_function[Result](function: Callable[[], Result], description: str) -> Job[Result]:
    """Call the picklable `function` in an actor. If it fails twice, raise `UserError` with `description`."""
    outcome = yield from try_call_with_retry(FunctionCall(function))
    if outcome.error:
        raise UserError(f"{description} failed twice: {outcome.error.rstrip('.')}. Finished work is kept.")
    return outcome.result


def run_in_order[Result](pool: Pool, jobs: Iterable[Job[Result]]) -> list[Result]:
    """Run `jobs` concurrently, and return their results in the order of `jobs`."""

    def index_result(index: int, job: Job[Result]) -> Job[tuple[int, Result]]:
        return index, (yield from job)

    results = dict(pool.run_jobs(index_result(index, job) for index, job in enumerate(jobs)))
    return [results[index] for index in range(len(results))]
