"""From a job to the launcher that runs it."""

import threading
from collections.abc import Iterator
from typing import Any

import torch

from ocnn import _backend
from ocnn._backend import Gpu, gpu_of
from ocnn.nn.kernels import _candidates, _search
from ocnn.nn.kernels._presets import find_preset
from ocnn.nn.kernels._problem import Config, Job, Problem
from ocnn.nn.kernels._results import UserCache, user_cache
from ocnn.nn.kernels._triton import launchers

# Within this factor of rows, a config that is already running beats one that must be compiled.
_REUSE_RATIO = 8
# Reuse may lead to more reuse, but only this far from the rows that the config was chosen for.
_MAX_DRIFT = 32


class Tuner:
    """Decides once for each problem, row bucket and device, and remembers the launcher."""

    def __init__(self, cache: UserCache) -> None:
        self._cache = cache
        self._lock = threading.RLock()
        self._decided: dict[tuple, Any] = {}
        self._running: dict[tuple[Problem, Gpu], dict[Config, list[int]]] = {}
        # What callers keep of the decisions, under keys of theirs.
        self.memos: dict[tuple, Any] = {}
        cache.on_load(self.forget)

    def forget(self) -> None:
        """Makes later jobs look at the cache again."""
        with self._lock:
            self._decided.clear()
            self._running.clear()
            self.memos.clear()

    def launcher(self, job: Job, with_gradients: bool = False) -> Any:
        """`with_gradients` compiles the likely kernels of a backward pass alongside its own."""
        key = _key(job)
        launcher = self._decided.get(key)
        if launcher is None:
            with self._lock:
                launcher = self._decided.get(key) or self._decide(job, key, with_gradients)
        return launcher

    def has_decided(self, job: Job) -> bool:
        return _key(job) in self._decided

    def _decide(self, job: Job, key: tuple, with_gradients: bool) -> Any:
        deterministic = key[-1]
        gpu = gpu_of(job.device)
        mode = "off" if gpu.name == "interpreter" else _backend.autotune_mode()
        # An answer given in a hurry is not remembered, so that a later call can still search.
        hurried = mode != "off" and _search.is_recording(job.device)
        self._cache.refresh()

        def choices(job: Job, mode: str) -> Iterator[Config]:
            # What was timed, or happened to run earlier, may differ in the next process.
            if not deterministic:
                yield from self._tuned_choices(job, gpu, mode)
            yield from _untimed_choices(job.problem, gpu)

        later = [
            launchers.launcher_for(
                problem, next(choices(job._replace(problem=problem), "off")), gpu
            )
            for problem in (job.problem.gradients() if with_gradients else ())
        ]
        for config in choices(job, "off" if hurried else mode):
            launcher = launchers.launcher_for(job.problem, config, gpu)
            error = launchers.load([launcher, *later], job.device).get(launcher)
            if error is None:
                break
        else:
            raise RuntimeError(
                f"Triton cannot build {job.problem} for {gpu.name}. "
                "Set OCNN_DISABLE_TRITON=1 to run on PyTorch instead."
            ) from error

        if not hurried:
            self._decided[key] = launcher
            if not deterministic:
                running = self._running.setdefault((job.problem, gpu), {})
                running.setdefault(config, []).append(job.rows)
        return launcher

    def _tuned_choices(self, job: Job, gpu: Gpu, mode: str) -> Iterator[Config]:
        """Configs from the most to the least preferred. The search runs only if it is reached."""
        problem, bucket = job.problem, job.bucket

        def cached(*buckets: int) -> Iterator[Config]:
            for near in buckets:
                result = self._cache.find(problem, near, gpu)
                if result and (mode != "full" or result.search == "full"):
                    yield result.config

        yield from cached(bucket)
        for config, row_counts in self._running.get((problem, gpu), {}).items():
            ratios = [max(rows, job.rows) / min(rows, job.rows) for rows in row_counts]
            if min(ratios) <= _REUSE_RATIO and ratios[0] <= _MAX_DRIFT:
                yield config
        yield from cached(bucket + 1, bucket - 1)
        if mode != "full" and (preset := find_preset(problem, bucket, gpu)):
            yield preset
        if mode != "off" and (result := _search.search(job, mode)):
            self._cache.record(problem, bucket, gpu, result)
            yield result.config


def _key(job: Job) -> tuple:
    deterministic = torch.are_deterministic_algorithms_enabled()
    return job.problem, job.bucket, job.args[0].get_device(), deterministic


def _untimed_choices(problem: Problem, gpu: Gpu) -> Iterator[Config]:
    default = _candidates.default_config(problem, gpu)
    if _candidates.is_feasible(default, problem, gpu):
        yield default
    yield _candidates.smallest_config(problem, gpu)


tuner = Tuner(user_cache)
