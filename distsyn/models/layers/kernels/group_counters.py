"""Orders the programs of one kernel launch through atomic counters in global memory.

A program draws a ticket when it starts, and the ticket selects its work. It then waits only for a group of programs
with lower tickets. Those have already started, so the launch cannot deadlock however few programs run at once, as
under MPS, MIG or overlapping NCCL kernels. Counter 0 issues tickets; counter g + 1 counts completions in group g.
"""

import triton
import triton.language as tl
from torch import Tensor

COUNTER_STRIDE = tl.constexpr(32)  # One cache line for each counter.
MAX_POLL_COUNT = tl.constexpr(2**24)  # Seconds of polling, where a normal wait takes microseconds.


def allocate_counters(group_sizes: Tensor) -> Tensor:
    """Return zeroed counters for one launch."""
    return group_sizes.new_zeros((len(group_sizes) + 1) * COUNTER_STRIDE.value)


@triton.jit
def draw_ticket(counters: tl.tensor) -> tl.tensor:
    return tl.atomic_add(counters, 1, sem="relaxed")


@triton.jit
def wait_for_group(counters: tl.tensor, group: tl.tensor, program_count: tl.tensor) -> tl.tensor:
    """Return 0 once `program_count` programs of `group` have finished, or NaN after a timeout.

    The caller adds the result to its output, so that a timeout is neither a hang nor a silently wrong value.
    """
    counter = counters + (group + 1) * COUNTER_STRIDE
    finished_count = tl.atomic_add(counter, 0, sem="acquire")
    poll_count = 0
    while (finished_count < program_count) & (poll_count < MAX_POLL_COUNT):
        finished_count = tl.atomic_add(counter, 0, sem="acquire")
        poll_count += 1
    tl.debug_barrier()
    return tl.where(finished_count < program_count, float("nan"), 0.0)


@triton.jit
def signal_completion(counters: tl.tensor, group: tl.tensor) -> None:
    tl.debug_barrier()  # Every thread's stores precede the release.
    tl.atomic_add(counters + (group + 1) * COUNTER_STRIDE, 1, sem="release")
