"""Keeping a second run out of a run's folder."""

import contextlib
import errno
from collections.abc import Iterator
from pathlib import Path

import filelock

from ocnn._support import printable, writing

# Lustre, NFS and FUSE file systems that have no flock each say so in their own way.
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EINVAL)
_LEASE_SECONDS = 20.0


@contextlib.contextmanager
def lock_folder(folder: Path) -> Iterator[None]:
    """Creates the folder and keeps other runs out of it. A killed process leaves it free."""
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        lock = _acquire(folder)
    if lock is None:
        raise OSError(f"Another run is writing to {folder}. Choose another: output=FOLDER")
    try:
        yield
    finally:
        lock.release()


def _acquire(folder: Path) -> filelock.BaseFileLock | None:
    """Returns the held lock, or None if another run holds it."""
    # The library's own fallback is a marker file, which outlives a job killed on another host.
    lock = filelock.FileLock(folder / ".lock", fallback_to_soft=False)
    try:
        return lock if _obtain(lock, 0) else None
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
    # A lease is renewed by its holder, so it expires soon after the holder has died.
    lease = filelock.SoftFileLease(folder / ".lease", lease_duration=_LEASE_SECONDS)
    if _obtain(lease, 0):
        return lease
    wait = 1.5 * _LEASE_SECONDS
    print(f"Waiting up to {wait:g} s to see whether another run still uses {printable(folder)}")
    return lease if _obtain(lease, wait) else None


def _obtain(lock: filelock.BaseFileLock, seconds: float) -> bool:
    try:
        lock.acquire(timeout=seconds)
    except filelock.Timeout:
        return False
    return True
