"""Compiles many kernels at once: for a caller that waits, or while the program goes on."""

import atexit
import collections
import contextlib
import logging
import math
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from time import monotonic, sleep
from typing import ClassVar

import torch

from ocnn._runtime.launch import Gpu, Kernel
from ocnn._runtime.settings import flag

_SECONDS_PER_LINE = 3.0
# Waits with a shorter pause between them are felt as one, and so are counted together.
_PAUSE_SECONDS = 5.0

# Unless the program has set up logging, Python prints its warnings on stderr.
_log = logging.getLogger("ocnn.progress")

_COMPILING = "compiling GPU kernels"

# Each compiler takes a few hundred MB, and a network has too few kernels to keep more busy.
_MAX_COMPILERS = 32
_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")


class Wait:
    """A wait for `total` pieces of work. `activity` names it, as in "compiling GPU kernels"."""

    # These are shared by waits that follow each other closely.
    _done: ClassVar[collections.Counter[str]] = collections.Counter()
    _silent_seconds = _last_update = 0.0

    def __init__(self, activity: str, total: int) -> None:
        if monotonic() - Wait._last_update > _PAUSE_SECONDS:
            Wait._done.clear()
            Wait._silent_seconds = 0.0
        Wait._last_update = monotonic()
        self._activity, self._earlier, self._total = activity, Wait._done[activity], total

    def update(self, done: int) -> None:
        Wait._done[self._activity] = done = self._earlier + done
        Wait._silent_seconds += monotonic() - Wait._last_update
        Wait._last_update = monotonic()
        if Wait._silent_seconds >= _SECONDS_PER_LINE and flag("OCNN_PROGRESS"):
            Wait._silent_seconds = 0.0
            line = "ocnn: %s, %d of %d so far (OCNN_PROGRESS=0 hides this)"
            _log.warning(line, self._activity, done, self._earlier + self._total)


@contextlib.contextmanager
def quiet_waits() -> Iterator[None]:
    """For a caller that shows its own progress, or was asked to show none."""
    was_disabled, _log.disabled = _log.disabled, True
    try:
        yield
    finally:
        _log.disabled = was_disabled


def load_all(kernels: Iterable[Kernel], device: torch.device) -> dict[Kernel, BaseException]:
    """Loads the kernels in parallel, and returns why some of them cannot run.

    Threads start at once, and a compiler holds the interpreter's lock for only a fifth of its time.
    """
    missing = [kernel for kernel in dict.fromkeys(kernels) if not kernel.is_loaded(device)]
    if not missing:
        return {}
    pool, progress = ThreadPoolExecutor(compiler_count()), Wait(_COMPILING, len(missing))
    try:
        loading = {kernel: pool.submit(kernel.load, device) for kernel in missing}
        pending = set(loading.values())
        while pending:
            pending = wait(pending, timeout=0.2).not_done
            progress.update(len(missing) - len(pending))
    finally:
        pool.shutdown(cancel_futures=True)  # After Ctrl-C, only those that have begun go on.
    return {kernel: error for kernel, done in loading.items() if (error := done.exception())}


def compiler_count() -> int:
    """One for each core that this process may use."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    # A container sees all the cores of its host, whatever its quota. "max" stands for no quota.
    with contextlib.suppress(OSError, ValueError):
        quota, period = map(int, _CPU_QUOTA.read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return min(cores, _MAX_COMPILERS)


# In the background, threads would take the interpreter's lock from the training loop. So a helper
# process compiles each batch into Triton's disk cache, and then ends. It is a fresh interpreter:
# unlike a fork it inherits no CUDA state, and unlike `multiprocessing` it does not import the
# user's script.

Order = tuple[Kernel, Gpu]

_LOWEST_PRIORITY = 19


def needs_compiling(kernel: Kernel, gpu: Gpu) -> bool:
    """False also if Triton cannot even look the kernel up. Loading it then gives the reason."""
    with contextlib.suppress(Exception):
        return not kernel.is_compiled(gpu)
    return False


class Backlog:
    """What was ordered and is not compiled yet. It is not safe across threads."""

    def __init__(self) -> None:
        self._waiting: dict[Order, None] = {}
        self._helper: _Helper | None = None
        self._attempted: set[Order] = set()

    def __bool__(self) -> bool:
        return bool(self._waiting or self._helper)

    def missing(self, kernels: Iterable[Kernel], gpu: Gpu) -> list[Kernel]:
        """Those that are not compiled, and that no helper has tried to compile.

        If one has tried in vain, loading the kernel compiles it or gives the reason.
        """
        untried = (kernel for kernel in kernels if (kernel, gpu) not in self._attempted)
        return [k for k in untried if self._is_pending((k, gpu)) or needs_compiling(k, gpu)]

    def order(self, kernels: Iterable[Kernel], gpu: Gpu) -> None:
        """Adds kernels to the next batch, unless they are on their way."""
        orders = ((kernel, gpu) for kernel in kernels)
        self._waiting |= {order: None for order in orders if not self._is_pending(order)}

    def start(self, is_urgent: bool = False) -> None:
        """Hands what is waiting to a helper, unless one is at work."""
        if self._waiting and self._helper is None:
            self._helper, self._waiting = _Helper(self._waiting, is_urgent), {}

    def collect(self) -> bool:
        """Whether a batch has ended since the last call."""
        if self._helper is None or self._helper.is_running():
            return False
        self._attempted.update(self._helper.orders)
        self.stop()
        return True

    def finish(self) -> None:
        """Waits until nothing that was ordered is missing."""
        while self:
            self.start(is_urgent=True)
            assert self._helper is not None
            progress = Wait(_COMPILING, len(self._helper.orders))
            while self._helper.is_running():
                sleep(0.05)
                progress.update(self._helper.count_done())
            self.collect()

    def stop(self) -> None:
        """Ends the helper. What it has compiled stays in the cache."""
        if self._helper is not None:
            self._helper.stop()
            self._helper = None

    def _is_pending(self, order: Order) -> bool:
        return order in self._waiting or (self._helper is not None and order in self._helper.orders)


class _Helper:
    """The process that runs `compile_helper` on one batch. One that cannot start has ended."""

    def __init__(self, orders: dict[Order, None], is_urgent: bool) -> None:
        self.orders, self._owner = orders, os.getpid()
        self._process: subprocess.Popen | None = None
        self._folder: Path | None = None
        atexit.register(self.stop)
        # In a frozen program, `sys.executable` is that program.
        if os.name == "posix" and sys.executable and not getattr(sys, "frozen", False):
            with contextlib.suppress(OSError):
                self._start(is_urgent)

    def _start(self, is_urgent: bool) -> None:
        self._folder = folder = Path(tempfile.mkdtemp(prefix="ocnn-compile-"))
        (folder / "orders").write_bytes(pickle.dumps(list(self.orders)))
        path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)  # noqa: PTH100
        with (folder / "done").open("wb") as done:
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-m",
                    "ocnn._runtime.compile_helper",
                    folder,
                    str(self._owner),
                ],
                stdin=subprocess.DEVNULL,
                stdout=done,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": path, "TMPDIR": str(folder)},
                # A group of its own can be killed as a whole, and a notebook's Ctrl-C spares it.
                process_group=0,
            )
        if not is_urgent:
            os.setpriority(os.PRIO_PROCESS, self._process.pid, _LOWEST_PRIORITY)

    def is_running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def count_done(self) -> int:
        with contextlib.suppress(OSError):
            return (self._folder / "done").stat().st_size if self._folder else 0
        return 0

    def stop(self) -> None:
        atexit.unregister(self.stop)
        if os.getpid() != self._owner:  # A forked child must leave its parent's helper alone.
            return
        if self._process is not None:
            with contextlib.suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        if self._folder is not None:
            shutil.rmtree(self._folder, ignore_errors=True)
