"""Advisory file locks, which the kernel releases when their holder dies.

Lustre and NFS may be mounted without flock. Every lock is then granted. The filelock library would fall back to
marker files there, and the marker of a job that was killed on one node would block its requeue on another.
"""

import errno
import fcntl
import os
from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path

_UNSUPPORTED_ERRNOS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


@contextmanager
def acquire_lock(path: Path, *, blocking: bool) -> Generator[bool]:
    """Hold an exclusive lock on `path`, which is created if necessary and never truncated.

    Args:
        path: The lock file.
        blocking: Whether to wait for another holder.

    Yields:
        False if another process holds the lock and `blocking` is false.
    """
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    try:
        yield _try_flock(descriptor, fcntl.LOCK_EX if blocking else fcntl.LOCK_EX | fcntl.LOCK_NB)
    finally:
        os.close(descriptor)


def is_lock_held(path: Path) -> bool:
    """Return whether some process holds an exclusive lock on `path`. This needs only read access."""
    try:
        with path.open("rb") as lock_file:
            return not _try_flock(lock_file.fileno(), fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False


def _try_flock(descriptor: int, operation: int) -> bool:
    try:
        fcntl.flock(descriptor, operation)
    except BlockingIOError:
        return False
    except OSError as error:
        if error.errno not in _UNSUPPORTED_ERRNOS:
            raise
    return True
