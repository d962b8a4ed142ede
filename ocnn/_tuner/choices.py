"""The configs for a job, from the most to the least preferred."""

from collections.abc import Callable, Iterator

from ocnn._operands import Config, Job, Problem
from ocnn._runtime import Gpu
from ocnn._tuner.candidates import default_config, is_feasible, smallest_config
from ocnn._tuner.results import Result, UserCache
from ocnn._tuner.shipped import find_preset

# Within this factor of rows, a config that is already running beats one that must be compiled.
_REUSE_RATIO = 8
# Reuse can chain from one row count to the next, up to this factor from the first one.
_MAX_DRIFT = 32


class Choices:
    """The tuned configs. They depend on timings and on earlier calls, so runs can differ."""

    def __init__(self, cache: UserCache) -> None:
        self._cache = cache
        self._running: dict[tuple[Problem, Gpu], dict[Config, list[int]]] = {}

    def forget(self) -> None:
        self._running.clear()

    def note_running(self, job: Job, gpu: Gpu, config: Config) -> None:
        self._running.setdefault((job.problem, gpu), {}).setdefault(config, []).append(job.rows)

    def tuned(
        self, job: Job, gpu: Gpu, mode: str, search: Callable[[], Result | None] = lambda: None
    ) -> Iterator[Config]:
        """`search` is called only if it is reached, and its result is saved."""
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
        if mode != "off" and (result := search()):
            self._cache.record(problem, bucket, gpu, result)
            yield result.config


def untimed_choices(problem: Problem, gpu: Gpu) -> Iterator[Config]:
    default = default_config(problem, gpu)
    if is_feasible(default, problem, gpu):
        yield default
    yield smallest_config(problem, gpu)
