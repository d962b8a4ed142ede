"""Triton's disk cache, which several processes may fill at once."""

import atexit
import contextlib
import functools
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import filelock

from ocnn._runtime import private_names as private

# A process that holds a kernel's lock for longer than this is taken to be suspended.
_KERNEL_LOCK_SECONDS = 30


class _NotCached(Exception):
    pass


def find_compiled(source: Any, target: Any, options: dict[str, Any]) -> Any:
    """What `triton.compile` gives if the cache has it, and otherwise None."""
    import triton

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise _NotCached

    writable_cache()
    # Triton asks a source for its code only after a miss.
    setattr(source, private.MAKE_IR, refuse)
    try:
        return triton.compile(source, target=target, options=options)
    except _NotCached:
        return None
    finally:
        delattr(source, private.MAKE_IR)


def compile_once(source: Any, target: Any, options: dict[str, Any]) -> Any:
    """`triton.compile`. If another process is at the same kernel, this waits for its result."""
    import triton

    if compiled := find_compiled(source, target, options):
        return compiled
    with taking_turns("-".join(map(str, (source.hash(), *options.values()))), _KERNEL_LOCK_SECONDS):
        return triton.compile(source, target=target, options=options)


@contextlib.contextmanager
def taking_turns(name: str, timeout: float) -> Iterator[None]:
    """Holds a lock among the users of the cache. It only saves work, so it may fail."""
    with contextlib.ExitStack() as stack:
        # Some network file systems have no locks. A timeout is an OSError.
        with contextlib.suppress(OSError, NotImplementedError):
            path = writable_cache() / "ocnn-locks" / name
            path.parent.mkdir(exist_ok=True)
            stack.enter_context(filelock.FileLock(path, timeout))
        yield


def writable_cache() -> Path:
    """The cache's folder. One that is read-only is replaced by a temporary one that links to it."""
    from triton import knobs

    folder = _writable(knobs.cache.dir)
    if folder != knobs.cache.dir:
        knobs.cache.dir = folder
    return Path(folder)


@functools.cache
def _writable(folder: str) -> str:
    with contextlib.suppress(OSError):
        Path(folder).mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder):
            return folder
    stand_in, owner = tempfile.mkdtemp(prefix="ocnn-triton-"), os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # A forked child may end before its parent.
            shutil.rmtree(stand_in, ignore_errors=True)

    for file in Path(folder).absolute().glob("*/*.*"):
        link = Path(stand_in, *file.parts[-2:])
        link.parent.mkdir(exist_ok=True)
        link.symlink_to(file)
    return stand_in
