"""The process that compiles a batch of a `Backlog`. Its arguments are a folder and its owner's id.

It writes one byte to stdout for each kernel that is done.
"""

import contextlib
import multiprocessing
import os
import pickle
import shutil
import signal
import socket
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from ocnn._runtime.compiling import Order, compiler_count, needs_compiling
from ocnn._runtime.triton_cache import taking_turns

_WATCH_SECONDS = 0.2
_MAX_SECONDS_FOR_A_TURN = 300


def _end_with(owner: int, folder: Path) -> None:
    """An owner that is killed cannot stop us, so we look whether it is still there."""

    def look(*_: object) -> None:
        if os.getppid() != owner:
            shutil.rmtree(folder, ignore_errors=True)
            os.killpg(0, signal.SIGKILL)

    signal.signal(signal.SIGALRM, look)
    signal.setitimer(signal.ITIMER_REAL, _WATCH_SECONDS, _WATCH_SECONDS)


def _compile(order: Order) -> None:
    kernel, gpu = order
    with contextlib.suppress(Exception):  # The owner meets the error again, and handles it.
        kernel.compile(gpu)
    os.write(sys.stdout.fileno(), b".")


def _main(folder: Path, owner: int) -> None:
    _end_with(owner, folder)
    orders: list[Order] = pickle.loads((folder / "orders").read_bytes())
    # Each helper uses all cores, so the helpers on one host take turns. Ranks need mostly the same
    # kernels, so the first helper does nearly all the work.
    with taking_turns(f"helper-{socket.gethostname()}", _MAX_SECONDS_FOR_A_TURN):
        missing = [(kernel, gpu) for kernel, gpu in orders if needs_compiling(kernel, gpu)]
        os.write(sys.stdout.fileno(), b"." * (len(orders) - len(missing)))
        if missing:
            # This process has no CUDA state, and forking spares each worker the import of PyTorch.
            workers, fork = min(compiler_count(), len(missing)), multiprocessing.get_context("fork")
            with ProcessPoolExecutor(workers, fork) as pool:
                list(pool.map(_compile, missing))
    os._exit(0)  # Unloading PyTorch would keep the owner waiting.


if __name__ == "__main__":
    _main(Path(sys.argv[1]), int(sys.argv[2]))
