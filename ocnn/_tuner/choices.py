"""The configs for a job, from the most to the least preferred."""

import functools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from ocnn._designs import PLAIN, Config, Designs, accepting, design_named
from ocnn._operands import BUCKETS, Job, Problem
from ocnn._runtime import Gpu
from ocnn._tuner import cache_file
from ocnn._tuner.cache_file import Devices
from ocnn._tuner.candidates import default_config, device_names, list_candidates, smallest_config
from ocnn._tuner.results import Result, UserCache, usable_result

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


# Presets: the tuning results that come with the package

_SHIPPED = Path(__file__).parent / "presets" / "tuned"


def preset_key(problem: Problem, bucket: int) -> str:
    """The key of a preset. It has no version, since presets stay useful across Triton releases."""
    return f"{problem._replace(precision=problem.precision_class)} rows<=4^{bucket}"


def find_preset(
    problem: Problem, bucket: int, gpu: Gpu, designs: Designs = (PLAIN,)
) -> Config | None:
    """The shipped config for this problem at the nearest row count.

    If the nearest is more than one bucket away, the untimed default is the safer choice, and is
    returned instead. So it is if the preset was never compared with the default's design. Either
    way there is no search.
    """
    for device in device_names(gpu):
        entries = _presets().get(device, {})
        for near in sorted(BUCKETS, key=lambda other: (abs(other - bucket), -other)):
            entry = entries.get(preset_key(problem, near))
            if result := usable_result(entry, problem, gpu, designs):
                default = default_config(problem, gpu, designs)
                is_fair = default.design == PLAIN.name or result.covers(default)
                return result.config if abs(near - bucket) <= 1 and is_fair else default
    return None


def save_presets(path: Path, gpu: Gpu, results: Iterable[tuple[Job, Result]]) -> None:
    """Merges the jobs' results into a file of presets for the GPU's architecture.

    A preset is used for a fourfold range of row counts and on other data, so the default config is
    saved unless the winner is clearly faster. With few rows, gains of up to 25 % came from how one
    row count happened to fill the GPU, and became equally large losses at another row count.
    """
    entries = {}
    for job, result in results:
        margin = 1.25 if job.bucket <= 8 else 1.03
        is_clear = result.default_ms is None or result.default_ms >= margin * result.ms
        default = default_config(job.problem, gpu, accepting(job.problem, job.rows, gpu))
        entry = result._replace(config=result.config if is_clear else default).to_entry()
        del entry["search"], entry["ms"], entry["default_ms"]
        entries[preset_key(job.problem, job.bucket)] = entry
    cache_file.update(path, lambda saved: saved.setdefault(gpu.architecture, {}).update(entries))


@functools.cache
def _presets() -> Devices:
    paths = sorted(_SHIPPED.glob("*.json"))
    return {
        name: e for path in paths for name, e in cache_file.read_cache_file(path)["devices"].items()
    }
