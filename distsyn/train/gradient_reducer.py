"""Sums gradients over ranks while the backward pass is still running, for ZeRO stage 0.

DeepSpeed reduces only after the backward pass at this stage. DistributedDataParallel cannot repeat a backward pass
that ran out of memory on one rank, and it binds autograd's accumulators to one stream, which breaks CUDA graph capture.
"""

from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from distsyn.distributed.context import DistributedContext

BUCKET_ELEMENT_COUNT = 8_000_000


class _Bucket:
    """The parameters whose gradients one all-reduce sends, and its buffer."""

    def __init__(self, parameters: list[Tensor], dtype: torch.dtype) -> None:
        self.parameters = parameters
        element_counts = [parameter.numel() for parameter in parameters]
        self.buffer = torch.empty(sum(element_counts), dtype=dtype, device=parameters[0].device)
        self.views = [
            view.view_as(parameter)
            for view, parameter in zip(self.buffer.split(element_counts), parameters, strict=True)
        ]
        self.pending_count = len(parameters)

    def get_gradients(self) -> list[Tensor]:
        """Return the gradients, with zeros for the parameters that this rank did not use."""
        gradients = []
        for parameter in self.parameters:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            gradients.append(parameter.grad)
        return gradients


def _split_into_buckets(parameters: Sequence[Tensor], dtype: torch.dtype) -> Iterator[_Bucket]:
    bucket_parameters: list[Tensor] = []
    element_count = 0
    for parameter in reversed(parameters):  # Approximately the order in which the backward pass produces gradients.
        if bucket_parameters and element_count + parameter.numel() > BUCKET_ELEMENT_COUNT:
            yield _Bucket(bucket_parameters, dtype)
            bucket_parameters = []
            element_count = 0
        bucket_parameters.append(parameter)
        element_count += parameter.numel()
    yield _Bucket(bucket_parameters, dtype)


class GradientReducer:
    """Starts each bucket's all-reduce as soon as its gradients are complete.

    Every rank sends every bucket once per step and in the same order, so ranks may differ in the parameters that they
    use and in their number of micro-batches.

    Args:
        parameters: The trainable parameters, in the order of `Module.parameters`.
        dtype: The dtype in which gradients are sent.
        distributed: The ranks to sum over.
    """

    def __init__(self, parameters: Sequence[Tensor], dtype: torch.dtype, distributed: DistributedContext) -> None:
        self.distributed = distributed
        self.buckets = list(_split_into_buckets(parameters, dtype))
        self._started_reductions: list[dist.Work] = []
        self._gradient_streams: set[torch.cuda.Stream] = set()
        self._is_last_backward = False
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(partial(self._mark_gradient_ready, bucket))
            for bucket in self.buckets
            for parameter in bucket.parameters
        ]

    @contextmanager
    def overlap_with_backward(self) -> Generator[None]:
        """Wrap the last backward pass of a step.

        If that pass runs out of memory and the step is repeated, the buckets already sent are not sent again: they
        held this rank's complete gradients.
        """
        for bucket in self.buckets:
            bucket.pending_count = len(bucket.parameters)
        self._is_last_backward = True
        try:
            yield
        finally:
            self._is_last_backward = False

    def _mark_gradient_ready(self, bucket: _Bucket, parameter: Tensor) -> None:
        if not self._is_last_backward:
            return
        if parameter.is_cuda:
            self._gradient_streams.add(torch.cuda.current_stream())
        bucket.pending_count -= 1
        if bucket.pending_count < 0:
            raise RuntimeError("A gradient was accumulated twice in one backward pass. Set use_reentrant=False.")
        if bucket.pending_count == 0:
            for unsent_bucket in self.buckets[len(self._started_reductions) :]:
                if unsent_bucket.pending_count:
                    break
                self._start_reduction(unsent_bucket)

    @torch.no_grad()
    def _start_reduction(self, bucket: _Bucket) -> None:
        for stream in self._gradient_streams:  # After CUDA graph capture, some gradients accumulate on a side stream.
            if stream != torch.cuda.current_stream():
                torch.cuda.current_stream().wait_stream(stream)
        torch._foreach_copy_(bucket.views, bucket.get_gradients())
        self.distributed.record_collective()
        reduction = dist.all_reduce(bucket.buffer, async_op=True)
        assert reduction is not None
        self._started_reductions.append(reduction)

    @torch.no_grad()
    def finish_reduction(self) -> None:
        """Send the remaining buckets, and replace every gradient with its sum over ranks."""
        for bucket in self.buckets[len(self._started_reductions) :]:
            self._start_reduction(bucket)
        for bucket, reduction in zip(self.buckets, self._started_reductions, strict=True):
            reduction.wait()  # With NCCL, this blocks the CUDA stream and not the host.
            torch._foreach_copy_(bucket.get_gradients(), bucket.views)
        self._started_reductions.clear()
        self._gradient_streams.clear()

    def close(self) -> None:
        """Remove the hooks from the parameters."""
        for hook in self._hooks:
            hook.remove()
