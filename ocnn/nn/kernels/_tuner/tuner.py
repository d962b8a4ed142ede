"""From a job to the launcher that runs it."""

import threading
from collections.abc import Iterator
from typing import Any

import torch

from ocnn import _runtime
from ocnn._runtime import Gpu, gpu_of
from ocnn.nn.kernels._core import Config, Job, Problem
from ocnn.nn.kernels._tuner.candidates import default_config, is_feasible, smallest_config
from ocnn.nn.kernels._tuner.presets import find_preset
from ocnn.nn.kernels._tuner.results import UserCache, user_cache
from ocnn.nn.kernels._tuner.search import is_recording, search_configs

# Within this factor of rows, a config that is already running beats one that must be compiled.
_REUSE_RATIO = 8
# Reuse can chain from one row count to the next, up to this factor from the first one.
_MAX_DRIFT = 32


class Tuner:
    """Chooses a launcher once for each problem, row bucket and device. Every route shares it.

    Attributes:
        layers: Where callers may keep its choices. It is emptied when those are forgotten.
    """

    def __init__(self, cache: UserCache) -> None:
        self._cache = cache
        self._lock = threading.RLock()
        self._launchers: dict[tuple, Any] = {}
        self.layers: dict[tuple, Any] = {}
        self._running: dict[tuple[Problem, Gpu], dict[Config, list[int]]] = {}
        cache.on_load(self.forget)

    def forget(self) -> None:
        """Makes later jobs look at the cache again."""
        with self._lock:
            self._launchers.clear()
            self.layers.clear()
            self._running.clear()

    def launcher(self, job: Job, with_gradients: bool = False) -> Any:
        """`with_gradients` compiles the likely kernels of a backward pass alongside its own."""
        deterministic = torch.are_deterministic_algorithms_enabled()
        key = job.problem, job.bucket, job.args[0].get_device(), deterministic
        launcher = self._launchers.get(key)
        if launcher is None:
            with self._lock:
                launcher = self._launchers.get(key)
                if launcher is None:
                    launcher, is_final = self._decide(job, deterministic, with_gradients)
                    if is_final:
                        self._launchers[key] = launcher
        return launcher

    def _decide(self, job: Job, deterministic: bool, with_gradients: bool) -> tuple[Any, bool]:
        """The launcher of the most preferred config that loads, and whether to keep it."""
        from ocnn.nn.kernels._triton import launcher_for, load_launchers

        gpu = gpu_of(job.device)
        mode = "off" if gpu.name == "interpreter" else _runtime.autotune_mode()
        # Nothing may be timed while a graph is recorded. The choice made then is not kept, so that
        # a later call can still search.
        is_final = mode == "off" or not is_recording(job.device)
        self._cache.refresh()

        def choices(job: Job, mode: str) -> Iterator[Config]:
            # Tuned choices depend on timings and on earlier calls, so they differ between runs.
            if not deterministic:
                yield from self._tuned_choices(job, gpu, mode)
            yield from _untimed_choices(job.problem, gpu)

        for_backward = [
            launcher_for(problem, next(choices(job._replace(problem=problem), "off")), gpu)
            for problem in (job.problem.gradients() if with_gradients else ())
        ]
        for config in choices(job, mode if is_final else "off"):
            launcher = launcher_for(job.problem, config, gpu)
            error = load_launchers([launcher, *for_backward], job.device).get(launcher)
            if error is None:
                break
        else:
            raise RuntimeError(
                f"Triton cannot build {job.problem} for {gpu.name}. "
                "Set OCNN_DISABLE_TRITON=1 to run on PyTorch instead."
            ) from error

        if is_final and not deterministic:
            running = self._running.setdefault((job.problem, gpu), {})
            running.setdefault(config, []).append(job.rows)
        return launcher, is_final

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
        if mode != "off" and (result := search_configs(job, mode)):
            self._cache.record(problem, bucket, gpu, result)
            yield result.config


def _untimed_choices(problem: Problem, gpu: Gpu) -> Iterator[Config]:
    default = default_config(problem, gpu)
    if is_feasible(default, problem, gpu):
        yield default
    yield smallest_config(problem, gpu)


shared_tuner = Tuner(user_cache)
