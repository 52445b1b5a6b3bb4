"""Starts Ray nodes that are private to one job, and connects to a cluster."""

import logging
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Generator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import NamedTuple

from parsing_workers.placement import NodeResources
from parsing_workers.privacy import LOOPBACK, build_ray_environment, get_local_address, set_node_address

JOIN_TIMEOUT_SECONDS = 300
CONNECT_TIMEOUT_SECONDS = 10


class ClusterError(Exception):
    """Ray did not start, cannot be reached, or cannot run any actor."""


class Cluster(NamedTuple):
    address: str
    token: str | None
    directory: str | None = None  # The private directory of this machine's node, if this process started one.


def _create_private_directory() -> tempfile.TemporaryDirectory[str]:
    # Not under TMPDIR: Ray appends up to 68 bytes to this path, and a socket path is limited to 107.
    return tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp", ignore_cleanup_errors=True)


@contextmanager
def start_node(
    token: str, cpu_count: int, gpu_count: int, ip_address: str = LOOPBACK, head_address: str = ""
) -> Generator[Cluster]:
    """Run a Ray node for the duration of the context.

    Args:
        token: The cluster's authentication token.
        cpu_count: The cores that the node offers.
        gpu_count: The GPUs that the node offers.
        ip_address: This machine's address in the cluster.
        head_address: HOST:PORT of the head node to join. If empty, this node is the head.
    """
    with _create_private_directory() as directory, Path(directory, "log").open("w+") as log_file:
        environment = {
            name: value for name, value in os.environ.items() if name not in ("RAY_ADDRESS", "RAY_AUTH_TOKEN")
        }
        arguments = [directory, ip_address, str(cpu_count), str(gpu_count), head_address]
        with subprocess.Popen(
            [sys.executable, "-m", "parsing_workers.node", *arguments],
            env=environment | build_ray_environment(Path(directory), token),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log_file,
            text=True,
            start_new_session=True,
        ) as supervisor:
            assert supervisor.stdout
            address = supervisor.stdout.readline().strip()
            if not address:
                log_file.seek(0)
                raise ClusterError(f"Ray did not start on this machine:\n{log_file.read()[-2000:]}")
            yield Cluster(address, token, directory)


def resolve_existing_cluster(address: str) -> Cluster:
    """Describe a cluster that the user started, with the token from Ray's standard locations."""
    token = os.environ.get("RAY_AUTH_TOKEN") or None
    token_path = Path(os.environ.get("RAY_AUTH_TOKEN_PATH") or os.path.expanduser("~/.ray/auth_token"))  # noqa: PTH111
    if not token and token_path.is_file():
        token = token_path.read_text().strip()
    return Cluster(address, token)


@contextmanager
def connect_to_cluster(cluster: Cluster, node_count: int = 1) -> Generator[list[NodeResources]]:
    """Connect as a driver, wait for `node_count` nodes, and yield their resources.

    Call this once in a process, before Ray is imported.
    """
    with nullcontext(cluster.directory) if cluster.directory else _create_private_directory() as directory:
        original_environment = dict(os.environ)
        os.environ.pop("RAY_AUTH_TOKEN", None)
        os.environ.update(build_ray_environment(Path(directory), cluster.token))
        import ray

        try:
            _connect_driver(cluster.address)
            yield _wait_for_nodes(node_count)
        finally:
            ray.shutdown()
            os.environ.clear()
            os.environ.update(original_environment)


def _connect_driver(address: str) -> None:
    import ray

    host, _, port = address.rpartition(":")
    try:
        # Ray itself would retry a closed port for minutes.
        socket.create_connection((host, int(port)), timeout=CONNECT_TIMEOUT_SECONDS).close()
        ip_address = get_local_address(host)
        set_node_address(ip_address)
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR, _node_ip_address=ip_address)
    except Exception as error:  # Ray raises many exception types.
        raise ClusterError(f"Cannot join the Ray cluster at {address}: {error}") from error


def _wait_for_nodes(node_count: int) -> list[NodeResources]:
    import ray

    deadline = time.monotonic() + JOIN_TIMEOUT_SECONDS
    while True:
        nodes = [
            NodeResources(node["NodeID"], int(node["Resources"].get("CPU", 0)), int(node["Resources"].get("GPU", 0)))
            for node in ray.nodes()
            if node["Alive"]
        ]
        if len(nodes) >= node_count:
            return nodes
        if time.monotonic() > deadline:
            raise ClusterError(f"Only {len(nodes)} of {node_count} nodes joined Ray in {JOIN_TIMEOUT_SECONDS} s.")
        time.sleep(0.2)
