"""Fills Triton's cache for a peer on all cores, so that its tuning takes seconds and not minutes.

Nothing timed here is kept: each library chooses its kernels later, with the GPU to itself.
"""

import importlib
import multiprocessing
import os
import sys
import traceback
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import triton
from triton.runtime.jit import JITFunction, MockTensor

from benchmarks.timing import Call, gpu_ms

Launch = tuple[str, str, dict[str, Any]]  # module, kernel, arguments

_LEAD_CYCLES = 500_000  # Enough to hide one launch.
_CORES = len(os.sched_getaffinity(0))


def start_compiling_peer(package: str, run_all_cases: Call, quick: bool) -> Callable[[], None]:
    """Compiles all that a Triton peer's tuner will try. Returns a function that waits for that.

    Triton's tuner compiles one candidate at a time and times each for 125 ms. From here on it
    takes up to three cold runs instead; the candidates and the choice stay the peer's.
    """
    autotuner = triton.runtime.Autotuner
    autotuner.cache_results = property(lambda _: False, lambda _, value: None)
    if quick:
        for tuner in _tuners(package):
            if isinstance(tuner, autotuner):
                tuner.configs = tuner.configs[:2]

    _time_candidates_with(_untimed)
    launches = _record(run_all_cases)
    for tuner in _tuners(package):
        tuner.cache.clear()
    _time_candidates_with(_brief_ms)

    print(f"{len(launches)} variants to compile")
    # At the lowest priority, since the other libraries are tuned meanwhile.
    pool = multiprocessing.get_context("spawn").Pool(_CORES, os.nice, (19,))
    running = pool.map_async(_compile, launches, 1)

    def wait() -> None:
        with pool:
            try:
                running.get()
            except Exception:
                traceback.print_exc()  # The peer's tuner meets that candidate again, and decides.
        print("compiled")

    return wait


def _untimed(call: Call) -> float:
    call()
    return 1.0


def _brief_ms(call: Call) -> float:
    """One run is exact enough for a long kernel, and those would take most of the time."""
    ms = gpu_ms(call, 1, _LEAD_CYCLES)
    return ms if ms > 1.5 else gpu_ms(call, 3, _LEAD_CYCLES)


def _time_candidates_with(clock: Callable[[Call], float]) -> None:
    def do_bench(call: Call, quantiles: object = None) -> list[float]:
        return [clock(call)] * 3

    triton.runtime.Autotuner.do_bench = property(lambda _: do_bench)


def _tuners(package: str) -> list[Any]:
    modules = [module for name, module in sys.modules.items() if name.split(".")[0] == package]
    values = [value for module in modules for value in vars(module).values()]
    return [value for value in values if "autotuner" in type(value).__name__.lower()]


def _record(run: Call) -> list[Launch]:
    """Runs with the matrix kernels skipped, and returns one launch for each compiled variant."""
    launches: dict[str, Launch] = {}
    real_run = JITFunction.run

    def record(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        where = kernel.fn.__module__, kernel.fn.__name__
        if "gemm" not in where[0]:
            return real_run(kernel, *args, **kwargs)
        named = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
        del named["grid"], named["warmup"]
        named = {k: v.dtype if isinstance(v, torch.Tensor) else v for k, v in named.items()}
        # Of an integer argument, Triton specialises only on being 1 or a multiple of 16.
        runtime = {parameter.name for parameter in kernel.params if not parameter.is_constexpr}
        variant = [
            (k, v == 1, v % 16 == 0) if k in runtime and type(v) is int else (k, v)
            for k, v in named.items()
        ]
        launches[str((where, variant))] = (*where, named)
        return None

    with mock.patch.object(JITFunction, "run", record):
        run()
    return list(launches.values())


def _compile(launch: Launch) -> None:
    module, name, named = launch
    kernel = getattr(importlib.import_module(module), name)
    while not isinstance(kernel, JITFunction):
        kernel = kernel.fn
    named = {k: MockTensor(v) if isinstance(v, torch.dtype) else v for k, v in named.items()}
    kernel.run(grid=(1,), warmup=True, **named)
