"""The actor pool on a real Ray node. Ray assigns GPUs by index, whether or not they exist."""

import json
import sys
from collections import Counter

import pytest

from parsing_workers.placement import Gpu, NodeResources, assign_gpus
from tests.support import run_subprocess

# Ray must be imported after `connect_to_cluster` has set its environment, so the scenarios run in a new process.
SCRIPT = """
import json, os, time
from distsyn.distributed.workers.retries import try_call
from parsing_workers.cluster import ClusterError, connect_to_cluster, start_node
from parsing_workers.placement import assign_gpus, build_cpu_options, reserve_gpus
from parsing_workers.pool import ActorPool

def check_actor_survives_error():
    first_pid = yield lambda worker: os.getpid()
    assert (yield from try_call(lambda worker: 1 / 0)).error
    return first_pid == (yield lambda worker: os.getpid())

def get_visible_devices():
    return (yield lambda worker: os.environ.get("CUDA_VISIBLE_DEVICES"))

def produce_job_slowly():
    time.sleep(0.5)
    results["job_ready_time"] = time.monotonic()
    yield get_visible_devices()

results = {}
os.environ["CUDA_VISIBLE_DEVICES"] = "0,1"
with start_node("token" * 8, cpu_count=4, gpu_count=2) as cluster, connect_to_cluster(cluster) as nodes:
    unplaceable_options = {"resources": {"lost_node": 1}}
    pool = ActorPool(dict, [unplaceable_options, *build_cpu_options(1)], placement_timeout=10)
    (results["cpu_actor_survives"],) = pool.run_jobs([check_actor_survives_error()])
    results["finished_job_count"] = len(list(pool.run_jobs(get_visible_devices() for _ in range(5))))
    try:
        list(ActorPool(dict, [unplaceable_options], placement_timeout=0.4).run_jobs(produce_job_slowly()))
    except ClusterError as error:
        results["placement_error"] = str(error)
        results["placement_wait_seconds"] = time.monotonic() - results["job_ready_time"]

    pools = [ActorPool(dict, [options]) for options in reserve_gpus(assign_gpus(nodes, 4)[:3])]
    results["devices"] = [device for pool in pools for device in pool.run_jobs([get_visible_devices()])]
    (results["gpu_actor_survives"],) = pools[0].run_jobs([check_actor_survives_error()])
print(json.dumps(results))
"""


@pytest.fixture(scope="module")
def pool_results():
    return json.loads(run_subprocess(sys.executable, "-c", SCRIPT).splitlines()[-1])


@pytest.mark.slow
def test_actor_is_replaced_after_an_error_only_if_it_has_a_gpu(pool_results):
    assert pool_results["cpu_actor_survives"]
    assert not pool_results["gpu_actor_survives"]


@pytest.mark.slow
def test_actors_run_on_their_assigned_gpus(pool_results):
    first_device, second_device, third_device = pool_results["devices"]
    assert {first_device, second_device} == {"0", "1"}
    assert third_device == first_device


@pytest.mark.slow
def test_unplaceable_actor_blocks_no_job(pool_results):
    assert pool_results["finished_job_count"] == 5


@pytest.mark.slow
def test_pool_without_any_placeable_actor_times_out(pool_results):
    assert "could not place any of 1 workers" in pool_results["placement_error"]
    assert (
        pool_results["placement_wait_seconds"] >= 0.4
    )  # The time that the driver spends reading input does not count.


def test_every_prefix_of_the_gpu_assignment_is_balanced():
    nodes = [NodeResources("a", 64, 4), NodeResources("b", 16, 2), NodeResources("no GPU", 8, 0)]
    assignments = assign_gpus(nodes, max_workers_per_gpu=4)
    assert len(assignments) == 24
    for worker_count in range(1, 25):
        counts = Counter(assignments[:worker_count])
        assert len(counts) == min(worker_count, 6)
        assert max(counts.values()) - min(counts.values()) <= 1


def test_gpu_assignment_is_limited_by_cores():
    assert assign_gpus([NodeResources("a", 3, 2)], 4) == [Gpu("a", 0), Gpu("a", 1), Gpu("a", 0)]
