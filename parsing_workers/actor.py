"""The Ray actor, which builds its worker once and then applies calls to it."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple


class FunctionCall(NamedTuple):
    """A call that does not use the worker, so that the actor need not build it."""

    function: Callable[[], Any]


type WorkerCall = Callable[[Any], Any] | FunctionCall


def apply_call(call: WorkerCall, get_worker: Callable[[], Any]) -> Any:
    return call.function() if isinstance(call, FunctionCall) else call(get_worker())


class Actor:
    def __init__(self, worker_factory: Callable[[], Any]) -> None:
        self.worker_factory = worker_factory

    @cached_property
    def worker(self) -> Any:
        # Not built in __init__, where Ray would report any exception as the actor's death.
        return self.worker_factory()

    def confirm_placement(self) -> str:
        """Return the id of the actor's node. The call completes once Ray has scheduled and started the actor."""
        import ray

        return ray.get_runtime_context().get_node_id()

    def apply_call(self, call: WorkerCall) -> Any:
        return apply_call(call, lambda: self.worker)
