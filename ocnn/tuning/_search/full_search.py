"""Runs the full search over many convolutions, checking each winner and saving it at once."""

import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from ocnn._backends import (
    DEFAULT_MAX_BUFFER,
    TorchBackend,
    TritonBackend,
    needs_tap_groups,
    tap_groups,
)
from ocnn._designs import Designs, accepting
from ocnn._operands import Job, KernelMap, Problem
from ocnn._ops import ConvCall
from ocnn._runtime import Backlog, gpu_of, quiet_waits
from ocnn._support import require
from ocnn._tuner import (
    Result,
    candidate_kernels,
    list_candidates,
    save_presets,
    search_configs,
    user_cache,
)

# The largest relative error against float64 that a winner may have. The benchmarks use it too.
ERROR_LIMITS = {"float32": 1e-5, "tf32": 2e-3, "float16": 2e-3, "bfloat16": 1e-2}


@dataclasses.dataclass(frozen=True)
class Tuned:
    """The outcome of the search for one kernel.

    Attributes:
        kernel: Its op, precision, and taps x input channels x output channels.
        rows: The rows of the convolution that it was found in.
        config: The fastest config, in words. None if the budget or the GPU's memory ran out.
        best_ms: The time of that config, with its share of the time of its plans, or None.
        default_ms: The time of the config that would run without tuning, or None.
    """

    kernel: str
    rows: int
    config: str | None = None
    best_ms: float | None = None
    default_ms: float | None = None


class _Task(NamedTuple):
    """A job whose tensors are made on demand, since a whole model's might not fit in memory."""

    problem: Problem
    bucket: int
    rows: int
    device: torch.device
    prepare: Callable[[], tuple[Job, Callable[[], torch.Tensor]]]

    @property
    def designs(self) -> Designs:
        return accepting(self.problem, self.rows, gpu_of(self.device))


def tune_calls(
    calls: Sequence[ConvCall], budget: float | None, progress: bool, presets: Path | None = None
) -> list[Tuned]:
    """Runs the full search for every kernel of `calls` that the cache has no full result for."""
    deadline = time.monotonic() + (math.inf if budget is None else budget)
    by_key: dict[tuple, _Task] = {}
    for task in (task for call in calls for task in _tasks_of(call)):
        # Of the tasks that share a cache entry, search the one that the most designs accept.
        if len(task.designs) >= len(by_key.get(task[:2], task).designs):
            by_key[task[:2]] = task
    tasks = list(by_key.values())
    user_cache.refresh()
    pending = [task for task in tasks if not _saved(task)]
    with contextlib.ExitStack() as stack:
        stack.enter_context(quiet_waits())
        if time.monotonic() < deadline:
            stack.callback(_compile_ahead(pending).stop)
        if progress:
            bar = require("tqdm", "tune").tqdm(pending, "Tuning", unit="kernel")
            pending = stack.enter_context(bar)
        for task in pending:
            if time.monotonic() >= deadline:
                break
            with contextlib.suppress(torch.OutOfMemoryError):
                _search(task)
    user_cache.reload()

    results = [(task, _saved(task)) for task in tasks]
    if presets and tasks:
        found = [(Job(task.problem, task.rows, ()), result) for task, result in results if result]
        save_presets(presets, gpu_of(tasks[0].device), found)
    return [
        Tuned(str(task.problem), task.rows, *((str(r.config), r.ms, r.default_ms) if r else ()))
        for task, r in results
    ]


def format_table(results: Sequence[Tuned]) -> str:
    """Formats tuning results as a table that compares each best config with the default.

    Args:
        results: What `tune_model` or `tune_shapes` returned.

    Returns:
        Text with a line for each kernel, and the geometric mean of the speed-ups.
    """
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
    """The task's full result, if its search covered every design that one would cover now."""
    gpu = gpu_of(task.device)
    result = user_cache.find(task.problem, task.bucket, gpu, task.designs)
    candidates = list_candidates(task.problem, gpu, "full", task.designs)
    is_full = result and result.search == "full" and all(map(result.covers, candidates))
    return result if is_full else None


def _compile_ahead(tasks: Sequence[_Task]) -> Backlog:
    """Starts compiling the candidates on all cores, in the order in which they will be timed."""
    backlog = Backlog()
    for task in tasks:
        gpu = gpu_of(task.device)
        backlog.order(candidate_kernels(task.problem, gpu, "full", task.designs), gpu)
    backlog.start()
    return backlog


def _search(task: _Task) -> None:
    job, reference = task.prepare()
    want = reference()
    limit = ERROR_LIMITS[task.problem.precision] * want.norm()
    if result := search_configs(
        job, "full", task.designs, is_right=lambda got: bool((got - want).norm() <= limit)
    ):
        user_cache.record(task.problem, task.bucket, gpu_of(task.device), result)


def _tasks_of(call: ConvCall) -> Iterator[_Task]:
    if not (call.kernel_map.spec.sources and call.kernel_map.spec.targets):
        return
    if call.kernel_map.table is not None and needs_tap_groups(call.kernel_map.spec):
        # Groups of one size share their kernels, and those in the middle have most neighbours.
        groups = call.kernel_map.plan(tap_groups)
        middle_last = sorted(enumerate(groups), key=lambda one: -abs(one[0] - len(groups) // 2))
        for taps, group in {group.spec.taps: group for _, group in middle_last}.items():
            # A group mirrors the opposite group and not itself, so alone it is not symmetric.
            alone = KernelMap(group.table, group.spec._replace(symmetric=False))
            shape = taps, *call.weights_shape[1:]
            yield from _tasks_of(call._replace(kernel_map=alone, weights_shape=shape))
        return
    # None stands for the weight gradient, and a bool for whether a convolution is transposed.
    forward = call.options.transposed
    for transposed in [forward, *[not forward] * call.input_grad, *[None] * call.weight_grad]:
        prepare = functools.partial(_prepare, call, transposed)
        job, _ = prepare()
        yield _Task(job.problem, job.bucket, job.rows, job.device, prepare)


def _prepare(call: ConvCall, transposed: bool | None) -> tuple[Job, Callable[[], torch.Tensor]]:
    """A job on random numbers, and a function that gives its result in float64."""
    kernel_map, device, depthwise = call.kernel_map, call.device, call.options.depthwise
    generator = torch.Generator(device).manual_seed(0)
    c_in, c_out = call.weights_shape[-2:]
    shapes = (
        (kernel_map.spec.sources, c_out if depthwise else c_in),
        (kernel_map.spec.targets, c_out),
    )
    a, b, weights = (
        torch.randn(shape, generator=generator, dtype=call.dtype, device=device)
        for shape in (*shapes, call.weights_shape)
    )
    fast = TritonBackend(depthwise, call.options.tf32_is_opt_in)
    exact = TorchBackend(depthwise, DEFAULT_MAX_BUFFER)

    def with_table() -> KernelMap:
        if kernel_map.table is not None:
            return kernel_map
        table = torch.arange(kernel_map.spec.targets, dtype=torch.int32, device=device)[:, None]
        return KernelMap(table, kernel_map.spec)

    if transposed is None:
        job = fast.weight_grad_job(a, b, kernel_map)
        return job, lambda: exact.weight_grad(a.double(), b.double(), with_table())
    x, wide_weights = b if transposed else a, weights.double().view(-1, c_in, c_out)
    job = fast.convolve_job(x, weights, None, kernel_map, transposed)
    return job, lambda: exact.convolve(x.double(), wide_weights, None, with_table(), transposed)
