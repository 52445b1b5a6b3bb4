"""Keeps Ray from contacting any address outside its cluster. Ray reads these settings when it is first imported."""

import os
import socket
from pathlib import Path

LOOPBACK = "127.0.0.1"


def build_ray_environment(home_directory: Path, token: str | None) -> dict[str, str]:
    """Write Ray's configuration files, and return the environment variables that select them.

    Args:
        home_directory: Becomes HOME. It must be unreadable by other users.
        token: The cluster's authentication token, if it has one.
    """
    # Without this file in HOME, Ray probes cloud metadata addresses.
    (home_directory / "ray_bootstrap_config.yaml").write_text("{}")
    environment = {
        "HOME": str(home_directory),
        "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"),  # noqa: PTH111
        "RAY_TMPDIR": str(home_directory),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "off",  # Otherwise Ray sends one report to say that statistics are disabled.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Listen on loopback, and probe no public DNS address.
    }
    if token:
        token_path = home_directory / "token"
        token_path.touch(0o600)
        token_path.write_text(token)
        environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN_PATH": str(token_path)}
    return environment


def set_node_address(ip_address: str) -> None:
    """Let this process join a multi-node cluster under `ip_address`. This uses Ray's private API."""
    from ray._private import ray_constants, services

    if ip_address != LOOPBACK:
        ray_constants.ENABLE_RAY_CLUSTER = True
        services.node_ip_address_from_perspective = lambda address=None: ip_address


def get_local_address(remote_host: str) -> str:
    """Return this machine's IP address on the route to `remote_host`. No packet is sent."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as udp_socket:
        udp_socket.connect((remote_host, 9))
        return udp_socket.getsockname()[0]
