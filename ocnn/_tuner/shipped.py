"""The tuning results that come with the package."""

import functools
from collections.abc import Iterable
from pathlib import Path

from ocnn._designs import PLAIN, Config, Designs, accepting
from ocnn._operands import BUCKETS, Job, Problem
from ocnn._runtime import Gpu
from ocnn._tuner import cache_file
from ocnn._tuner.cache_file import Devices
from ocnn._tuner.candidates import default_config, device_names
from ocnn._tuner.results import Result, usable_result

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
