"""Names of temporary files and directories, and deletion of those that a killed process left behind.

A name records the target, the host and the process id: `.<target>.<host>-<pid>-<random>.partial`. Nothing with
another name is ever deleted.
"""

import hashlib
import os
import re
import shutil
import socket
import time
import uuid
from collections.abc import Collection
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path

import psutil

# A process on another host cannot be queried, so its temporary is stale only after this long without a write.
REMOTE_IDLE_TIMEOUT_SECONDS = 24 * 60 * 60
MAX_TARGET_NAME_LENGTH = 48  # Keeps the temporary name under the file system's limit of 255 bytes.

# Release 0.1.0 wrote no host and process id.
_NAME_PATTERN = re.compile(
    r"\.(?P<target>.+)\.((?P<host>[0-9a-f]{8})-(?P<pid>\d{1,9})-)?[0-9a-f]{8}\.partial", re.DOTALL
)
_CACHE_ENTRY_PATTERN = re.compile(r"[0-9a-f]{16}(\.\w+)?")


def build_temporary_path(target_path: Path) -> Path:
    """Return an unused path beside `target_path` that identifies this process as its writer."""
    target_name = target_path.name[:MAX_TARGET_NAME_LENGTH]
    return target_path.with_name(f".{target_name}.{_get_host_id()}-{os.getpid()}-{uuid.uuid4().hex[:8]}.partial")


def delete_temporary(path: Path) -> None:
    """Delete a temporary file or directory tree, if it exists. Symbolic links are not followed."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)  # Another process may be deleting the same tree.
    else:
        path.unlink(missing_ok=True)


def delete_stale_temporaries(directory: Path, locked_names: Collection[str] = ()) -> None:
    """Delete the temporaries in `directory` whose writer is dead.

    Args:
        directory: Not searched recursively. It need not exist.
        locked_names: Glob patterns of targets for which the caller is the only writer. Their temporaries are stale
            whichever host wrote them.
    """
    for path in directory.glob(".*.partial"):
        name_match = _NAME_PATTERN.fullmatch(path.name)
        with suppress(OSError):  # It has just been renamed, or it belongs to another user.
            if name_match and _is_stale(path, name_match, locked_names):
                delete_temporary(path)


def _is_stale(path: Path, name_match: re.Match[str], locked_names: Collection[str]) -> bool:
    if name_match["host"] == _get_host_id():
        return not _is_process_running(int(name_match["pid"]))
    if any(fnmatchcase(name_match["target"], pattern) for pattern in locked_names):
        return True
    # Without a host id, a user's name could have this form too, unless the target is the name of a cache entry.
    if not name_match["host"] and not _CACHE_ENTRY_PATTERN.fullmatch(name_match["target"]):
        return False
    last_write_time = max(entry.lstat().st_mtime for entry in [path, *path.rglob("*")])
    return time.time() - last_write_time > REMOTE_IDLE_TIMEOUT_SECONDS


def _is_process_running(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return psutil.pid_exists(pid)  # /proc may hide other users' processes.


@cache
def _get_host_id() -> str:
    """Identify the set of processes that share process ids: one host name and, in containers, one PID namespace."""
    identifiers = [socket.gethostname()]
    with suppress(OSError):  # Only Linux has these.
        identifiers.append(Path("/proc/sys/kernel/random/boot_id").read_text())
        identifiers.append(str(Path("/proc/self/ns/pid").readlink()))
    return hashlib.sha256(repr(identifiers).encode()).hexdigest()[:8]
