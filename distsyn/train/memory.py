"""Recovers from out-of-memory errors with smaller batches, or reports the settings that reduce memory use."""

import gc
import math
from collections.abc import Callable, Generator, Sequence
from contextlib import contextmanager

import torch

from distsyn.errors import UserError

# cuBLAS, cuDNN, the CPU allocator and torch.compile raise other subclasses of RuntimeError than OutOfMemoryError.
_OUT_OF_MEMORY_MESSAGES = ("out of memory", "ALLOC_FAILED", "ALLOCATION_FAILED", "can't allocate memory")
ACCUMULATION_GROWTH_FACTOR = 1.25


def is_out_of_memory_error(error: RuntimeError) -> bool:
    """Whether `error` reports a failed allocation on a GPU or a CPU."""
    return isinstance(error, torch.OutOfMemoryError) or any(text in str(error) for text in _OUT_OF_MEMORY_MESSAGES)


def release_cached_memory() -> None:
    """Free the tensors of a failed pass. Call it outside the `except` block, whose traceback references them."""
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()


def build_out_of_memory_error(error: RuntimeError, activity: str, remedy: str) -> UserError:
    """Return the message for an out-of-memory error that a retry cannot avoid.

    Args:
        error: PyTorch's error.
        activity: Completes "Out of memory while ...".
        remedy: A sentence that names the settings to change.
    """
    allocator_message = ". ".join(str(error).split(". ")[:3])  # The rest is advice on allocator settings.
    return UserError(f"Out of memory while {activity}. {remedy}\nPyTorch reported: {allocator_message}")


@contextmanager
def explain_out_of_memory(activity: str, remedy: str) -> Generator[None]:
    """Convert an out-of-memory error to a UserError. See `build_out_of_memory_error` for `activity` and `remedy`."""
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory_error(error):
            raise
        raise build_out_of_memory_error(error, activity, remedy) from None


def reduce_micro_batch_size(micro_batch_size: int, local_batch_size: int) -> int:
    """Return the next smaller size that splits `local_batch_size` evenly. `micro_batch_size` must be above 1.

    The number of accumulation steps grows geometrically (1, 2, 3, 4, 5, 7, 9, ...), which bounds the retries.
    """
    accumulation_steps = math.ceil(ACCUMULATION_GROWTH_FACTOR * math.ceil(local_batch_size / micro_batch_size))
    return min(math.ceil(local_batch_size / accumulation_steps), micro_batch_size - 1)


def run_with_batch_splitting[T, R](function: Callable[[Sequence[T]], R], items: Sequence[T]) -> list[R]:
    """Call `function(items)`, and halve `items` recursively after an out-of-memory error.

    Args:
        function: Evaluates one batch. It must not call a collective operation.
        items: The examples of the batch, or their indices.

    Returns:
        One result per sub-batch, in the order of `items`.
    """
    if len(items) <= 1:
        remedy = "Shorten the longest input, lower model.max_length in pretraining, or set device=cpu."
        with explain_out_of_memory("evaluating a single example", remedy):
            return [function(items)]
    try:
        return [function(items)]
    except RuntimeError as error:
        if not is_out_of_memory_error(error):
            raise
    release_cached_memory()
    midpoint = len(items) // 2
    return run_with_batch_splitting(function, items[:midpoint]) + run_with_batch_splitting(function, items[midpoint:])
