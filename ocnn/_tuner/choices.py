"""The configs for a job, from the most to the least preferred."""

from collections.abc import Callable, Iterator

from ocnn._designs import PLAIN, Config, Designs, design_named
from ocnn._operands import Job, Problem
from ocnn._runtime import Gpu
from ocnn._tuner.candidates import default_config, list_candidates, smallest_config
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
        self._running: dict[tuple[Problem, Gpu], dict[tuple[Config, Designs], list[int]]] = {}

    def forget(self) -> None:
        self._running.clear()

    def note_running(self, job: Job, gpu: Gpu, designs: Designs, config: Config) -> None:
        """`designs` are those that the config was chosen among."""
        running = self._running.setdefault((job.problem, gpu), {})
        running.setdefault((config, designs), []).append(job.rows)

    def tuned(
        self,
        job: Job,
        gpu: Gpu,
        designs: Designs,
        mode: str,
        search: Callable[[], Result | None] = lambda: None,
    ) -> Iterator[Config]:
        """Those of `designs`. `search` is called only if it is reached, and its result is saved."""
        problem, bucket = job.problem, job.bucket

        def cached(*buckets: int) -> Iterator[Config]:
            for near in buckets:
                result = self._cache.find(problem, near, gpu, designs)
                if not result or (mode == "full" and result.search != "full"):
                    continue
                # A search on rows that a design declined must not keep it from rows that it takes.
                # Full results for this bucket, and released ones, are left to `ocnn tune`.
                is_firm = not result.searched or (result.search, near) == ("full", bucket)
                if is_firm or all(
                    map(result.covers, list_candidates(problem, gpu, "quick", designs))
                ):
                    yield result.config

        yield from cached(bucket)
        preferred = design_named(default_config(problem, gpu, designs).design)
        for (config, rivals), row_counts in self._running.get((problem, gpu), {}).items():
            # A small level's config must not keep a larger level from a design that needs its size.
            if design_named(config.design) not in designs or preferred not in rivals:
                continue
            ratios = [max(rows, job.rows) / min(rows, job.rows) for rows in row_counts]
            if min(ratios) <= _REUSE_RATIO and ratios[0] <= _MAX_DRIFT:
                yield config
        yield from cached(bucket + 1, bucket - 1)
        if mode != "full" and (preset := find_preset(problem, bucket, gpu, designs)):
            yield preset
        if mode != "off" and (result := search()):
            self._cache.record(problem, bucket, gpu, result)
            yield result.config


def untimed_choices(problem: Problem, gpu: Gpu, designs: Designs = (PLAIN,)) -> Iterator[Config]:
    default = default_config(problem, gpu, designs)
    if design_named(default.design).is_feasible(default, problem, gpu):
        yield default
    yield smallest_config(problem, gpu)
