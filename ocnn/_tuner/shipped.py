"""The tuning results that come with the package."""

import functools
from collections.abc import Iterable
from pathlib import Path

from ocnn._operands import BUCKETS, Config, Problem
from ocnn._runtime import Gpu
from ocnn._tuner import cache_file
from ocnn._tuner.cache_file import Devices
from ocnn._tuner.candidates import default_config, device_names
from ocnn._tuner.results import Result, usable_result

_SHIPPED = Path(__file__).parent / "presets" / "tuned"


def preset_key(problem: Problem, bucket: int) -> str:
    """The key of a preset. It has no version, since presets stay useful across Triton releases."""
    return f"{problem._replace(precision=problem.precision_class)} rows<=4^{bucket}"


def find_preset(problem: Problem, bucket: int, gpu: Gpu) -> Config | None:
    """The shipped config for this problem at the nearest row count.

    If the nearest is more than one bucket away, the untimed default is the safer choice, and is
    returned instead. Either way there is no search.
    """
    for device in device_names(gpu):
        entries = _presets().get(device, {})
        for near in sorted(BUCKETS, key=lambda other: (abs(other - bucket), -other)):
            if result := usable_result(entries.get(preset_key(problem, near)), problem, gpu):
                return result.config if abs(near - bucket) <= 1 else default_config(problem, gpu)
    return None


def save_presets(path: Path, gpu: Gpu, results: Iterable[tuple[Problem, int, Result]]) -> None:
    """Merges (problem, bucket, result) into a file of presets for the GPU's architecture.

    A preset is used for a fourfold range of row counts and on other data, so the default config is
    saved unless the winner is clearly faster. With few rows, gains of up to 25 % came from how one
    row count happened to fill the GPU, and became equally large losses at another row count.
    """
    entries = {}
    for problem, bucket, result in results:
        margin = 1.25 if bucket <= 8 else 1.03
        is_clear = result.default_ms is None or result.default_ms >= margin * result.ms
        config = result.config if is_clear else default_config(problem, gpu)
        entries[preset_key(problem, bucket)] = {"config": config.to_mapping()}
    cache_file.update(path, lambda saved: saved.setdefault(gpu.architecture, {}).update(entries))


@functools.cache
def _presets() -> Devices:
    paths = sorted(_SHIPPED.glob("*.json"))
    return {
        name: e for path in paths for name, e in cache_file.read_cache_file(path)["devices"].items()
    }
