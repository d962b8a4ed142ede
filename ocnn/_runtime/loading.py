"""Compiles and loads several kernels at once, for a caller that waits for them."""

import contextlib
import math
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import torch

from ocnn._runtime.launch import Kernel
from ocnn._runtime.progress import Wait

COMPILING = "compiling GPU kernels"

# Each compiler takes a few hundred MB, and a network has too few kernels to keep more busy.
_MAX_COMPILERS = 32
_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def load_all(kernels: Iterable[Kernel], device: torch.device) -> dict[Kernel, BaseException]:
    """Loads the kernels in parallel, and returns why some of them cannot run.

    Threads start at once, and a compiler holds the interpreter's lock for only a fifth of its time.
    """
    missing = [kernel for kernel in dict.fromkeys(kernels) if not kernel.is_loaded(device)]
    if not missing:
        return {}
    pool, progress = ThreadPoolExecutor(compiler_count()), Wait(COMPILING, len(missing))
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
