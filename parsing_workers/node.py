"""A program that runs one Ray node until its standard input closes, which happens however its parent exits.

Once the node is running, it prints one line: the cluster's address.
"""

import contextlib
import os
import shutil
import signal
import sys
from typing import Any

from parsing_workers.privacy import set_node_address

OBJECT_STORE_BYTES = 256 * 2**20  # Ray's default is a fraction of the machine's memory, whatever the job's limit.


def start_ray(directory: str, ip_address: str, cpu_count: str, gpu_count: str, head_address: str) -> str:
    """Start a head node, or join `head_address`. Returns the cluster's address. No port is fixed."""
    import ray

    set_node_address(ip_address)
    if not head_address:
        context: Any = ray.init(
            "local",
            num_cpus=int(cpu_count),
            num_gpus=int(gpu_count),
            object_store_memory=OBJECT_STORE_BYTES,
            include_dashboard=False,
            log_to_driver=False,
            _node_ip_address=ip_address,
        )
        return context.address_info["gcs_address"]

    from ray.scripts.scripts import start

    options = {
        "address": head_address,
        "node-ip-address": ip_address,
        "temp-dir": f"{directory}/ray",
        "num-cpus": cpu_count,
        "num-gpus": gpu_count,
        "object-store-memory": OBJECT_STORE_BYTES,
        "min-worker-port": 0,
        "max-worker-port": 0,
        "dashboard-agent-listen-port": 0,
    }
    start([f"--{name}={value}" for name, value in options.items()], standalone_mode=False)
    return head_address


def supervise_node(directory: str, *arguments: str) -> None:
    """Run `start_ray` in a new process group. At end of input, kill the group and delete Ray's private `directory`."""
    # SLURM's time-limit signal reaches every process of a step. If it killed Ray, the driver could not requeue the job.
    for signal_number in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(signal_number, signal.SIG_IGN)  # Ray's processes inherit this.
    child_pid = os.fork()
    if child_pid == 0:
        os.setpgrp()  # Ray's processes join this group.
        with os.fdopen(os.dup(1), "w") as original_stdout:
            os.dup2(2, 1)
            print(start_ray(directory, *arguments), file=original_stdout)
        while True:
            signal.pause()
    os.close(1)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # This process must survive to clean up.
    sys.stdin.read()
    with contextlib.suppress(ProcessLookupError):
        os.killpg(child_pid, signal.SIGKILL)
    os.waitpid(child_pid, 0)
    shutil.rmtree(directory, ignore_errors=True)


if __name__ == "__main__":
    supervise_node(*sys.argv[1:])
