"""Runs the full search over many convolutions, checking each winner and saving it at once."""

import contextlib
import dataclasses
import functools
import math
import multiprocessing
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, wait
from pathlib import Path
from typing import NamedTuple

import torch

from ocnn._backend import gpu_of
from ocnn._extras import require
from ocnn.nn._ops.conv import ConvCall
from ocnn.nn.kernels._backends import DEFAULT_MAX_BUFFER, triton_backend
from ocnn.nn.kernels._candidates import candidates
from ocnn.nn.kernels._kernel_map import KernelMap
from ocnn.nn.kernels._presets import save_presets
from ocnn.nn.kernels._problem import Job, Problem
from ocnn.nn.kernels._results import Result, user_cache
from ocnn.nn.kernels._torch_backend import TorchBackend

# The most relative error against float64 that a winner may have. The tests and the benchmarks hold
# every convolution to these too.
ERROR_LIMITS = {"float32": 1e-5, "tf32": 2e-3, "float16": 2e-3, "bfloat16": 1e-2}


@dataclasses.dataclass(frozen=True)
class Tuned:
    """The outcome of the search for one kernel.

    Attributes:
        kernel: Its op, precision, and taps x input channels x output channels.
        rows: The rows of the convolution that it was found in.
        config: The fastest config, in words. None if the budget or the GPU's memory ran out.
        best_ms: The time of that config, or None.
        default_ms: The time of the config that would run without tuning, or None.
    """

    kernel: str
    rows: int
    config: str | None = None
    best_ms: float | None = None
    default_ms: float | None = None


class _Task(NamedTuple):
    """A job without its tensors, which for a whole model might not fit in memory together."""

    problem: Problem
    bucket: int
    rows: int
    device: torch.device
    prepare: Callable[[], tuple[Job, Callable[[], torch.Tensor]]]


def tune_calls(
    calls: Sequence[ConvCall],
    budget: float | None,
    progress: bool,
    processes: int = 0,
    presets: Path | None = None,
) -> list[Tuned]:
    """Searches for whatever the cache holds no full result for.

    With `processes`, candidates compile in that many other processes. Python's lock holds threads
    to a few times one core's speed, but processes need a main module that is safe to import.
    """
    deadline = time.monotonic() + (math.inf if budget is None else budget)
    tasks = list({task[:2]: task for call in calls for task in _tasks_of(call)}.values())
    user_cache.refresh()
    pending = [task for task in tasks if not _saved(task)]
    with contextlib.ExitStack() as stack:
        compiling = _compile_in_processes(pending, processes, stack) if processes else {}
        if progress:
            bar = require("tqdm", "tune").tqdm(pending, "Tuning", unit="kernel")
            pending = stack.enter_context(bar)
        for task in pending:
            left = deadline - time.monotonic()
            wait(compiling.get(task.problem, []), None if budget is None else max(left, 0))
            if time.monotonic() >= deadline:
                break
            with contextlib.suppress(torch.OutOfMemoryError):
                _search(task)
    user_cache.reload()

    results = [(task, _saved(task)) for task in tasks]
    if presets and tasks:
        found = [(task.problem, task.bucket, result) for task, result in results if result]
        save_presets(presets, gpu_of(tasks[0].device), found)
    return [
        Tuned(str(task.problem), task.rows, *((str(r.config), r.ms, r.default_ms) if r else ()))
        for task, r in results
    ]


def format_table(results: Sequence[Tuned]) -> str:
    """The untimed default against the best config, one line for each kernel."""
    lines = [f"{'kernel':<42}{'rows':>10}{'default ms':>12}{'best ms':>9}{'gain':>7}  config"]
    gains = []
    for result in results:
        line = f"{result.kernel:<42}{result.rows:>10,}"
        if result.best_ms and result.default_ms:
            gains.append(result.default_ms / result.best_ms)
            line += f"{result.default_ms:>12.3f}{result.best_ms:>9.3f}{gains[-1]:>6.2f}x"
        elif result.best_ms:
            line += f"{'-':>12}{result.best_ms:>9.3f}{'-':>7}"
        lines.append(f"{line}  {result.config or 'not searched; run again to continue'}")
    if gains:
        mean = math.exp(sum(map(math.log, gains)) / len(gains))
        lines.append(f"Geometric mean of the gains: {mean:.2f}x")
    return "\n".join(lines)


def _saved(task: _Task) -> Result | None:
    result = user_cache.find(task.problem, task.bucket, gpu_of(task.device))
    return result if result and result.search == "full" else None


def _search(task: _Task) -> None:
    from ocnn.nn.kernels._search import search  # imports Triton

    job, reference = task.prepare()
    want = reference()
    limit = ERROR_LIMITS[task.problem.precision] * want.norm()
    if result := search(job, "full", is_right=lambda got: bool((got - want).norm() <= limit)):
        user_cache.record(task.problem, task.bucket, gpu_of(task.device), result)


def _tasks_of(call: ConvCall) -> Iterator[_Task]:
    # None stands for the weight gradient, and a bool for whether a convolution is the adjoint.
    directions = [call.adjoint, *[not call.adjoint] * call.input_grad, *[None] * call.weight_grad]
    for adjoint in directions if call.kernel_map.sources and call.kernel_map.targets else ():
        prepare = functools.partial(_prepare, call, adjoint)
        job, _ = prepare()
        yield _Task(job.problem, job.bucket, job.rows, job.device, prepare)


def _prepare(call: ConvCall, adjoint: bool | None) -> tuple[Job, Callable[[], torch.Tensor]]:
    """A job on random numbers, and a function that gives its result in float64."""
    kernel_map, device = call.kernel_map, call.device
    generator = torch.Generator(device).manual_seed(0)
    c_in, c_out = call.weights_shape[-2:]
    shapes = (kernel_map.sources, c_out if call.depthwise else c_in), (kernel_map.targets, c_out)
    a, b, weights = (
        torch.randn(shape, generator=generator, dtype=call.dtype, device=device)
        for shape in (*shapes, call.weights_shape)
    )
    fast, exact = triton_backend(call.depthwise), TorchBackend(call.depthwise, DEFAULT_MAX_BUFFER)

    def with_table() -> KernelMap:
        if isinstance(kernel_map, KernelMap):
            return kernel_map
        table = torch.arange(kernel_map.targets, dtype=torch.int32, device=device)[:, None]
        return KernelMap(table, kernel_map.sources, symmetric=True)

    if adjoint is None:
        job = fast.weight_grad_job(a, b, kernel_map)
        return job, lambda: exact.weight_grad(a.double(), b.double(), with_table())
    x, wide_weights = b if adjoint else a, weights.double().view(-1, c_in, c_out)
    job = fast.convolve_job(x, weights, None, kernel_map, adjoint)
    return job, lambda: exact.convolve(x.double(), wide_weights, None, with_table(), adjoint)


def _compile_in_processes(
    tasks: Sequence[_Task], processes: int, stack: contextlib.ExitStack
) -> dict[Problem, list[Future]]:
    from ocnn.nn.kernels._triton.launchers import compile_ahead  # imports Triton

    pool = ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"))
    stack.callback(pool.shutdown, cancel_futures=True)
    compiling = {}
    for problem, gpu in dict.fromkeys((task.problem, gpu_of(task.device)) for task in tasks):
        # Split-K is decided at launch, so configs that differ only in it are one kernel.
        configs = {dataclasses.replace(c, split_k=0) for c in candidates(problem, gpu, "full")}
        compiling[problem] = [pool.submit(compile_ahead, problem, c, gpu) for c in configs]
    return compiling
