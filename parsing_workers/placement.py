"""Assigns actors to CPUs and GPUs."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

type ActorOptions = dict[str, Any]  # The keyword arguments of Ray's `ActorClass.options`.

GPU_FRACTION_UNITS = 10_000  # Ray counts resources in units of 0.0001.


class NodeResources(NamedTuple):
    node_id: str
    cpu_count: int
    gpu_count: int


class Gpu(NamedTuple):
    node_id: str
    device_index: int


def assign_gpus(nodes: Sequence[NodeResources], max_workers_per_gpu: int) -> list[Gpu]:
    """Return the GPU of every worker that fits, with one core each.

    The order is round-robin over nodes and GPUs, so any prefix of the list is spread evenly too.
    """
    assignments = []
    for worker_index in range(max((node.cpu_count for node in nodes), default=0)):
        for node in nodes:
            if worker_index < min(node.cpu_count, max_workers_per_gpu * node.gpu_count):
                round_index, device_index = divmod(worker_index, node.gpu_count)
                assignments.append((round_index, Gpu(node.node_id, device_index)))
    return [gpu for _, gpu in sorted(assignments, key=lambda assignment: assignment[0])]


def build_cpu_options(worker_count: int) -> list[ActorOptions]:
    """Return the options of `worker_count` actors with one core each."""
    return [{"num_cpus": 1, "scheduling_strategy": "SPREAD"} for _ in range(worker_count)]


def reserve_gpus(assignments: Sequence[Gpu]) -> list[ActorOptions]:
    """Reserve each GPU in `assignments`, and return the options of one actor for each entry.

    Given only fractional requests, Ray fills one GPU before it uses the next. A placement group for each GPU confines
    its actors to that device. Ray releases the groups when the driver disconnects.
    """
    from ray.util.placement_group import placement_group
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    options_by_gpu = {}
    for gpu, worker_count in Counter(assignments).items():
        group = placement_group(
            [{"CPU": worker_count, "GPU": 1}], bundle_label_selector=[{"ray.io/node-id": gpu.node_id}]
        )
        options_by_gpu[gpu] = {
            "num_cpus": 1,
            "num_gpus": GPU_FRACTION_UNITS // worker_count / GPU_FRACTION_UNITS,
            "scheduling_strategy": PlacementGroupSchedulingStrategy(group, placement_group_bundle_index=0),
        }
    return [options_by_gpu[gpu] for gpu in assignments]
