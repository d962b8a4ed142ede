"""The tuning results that come with the package."""

import functools
from collections.abc import Iterable
from pathlib import Path

from ocnn._backend import Gpu
from ocnn.nn.kernels import _cache_file
from ocnn.nn.kernels._cache_file import Devices
from ocnn.nn.kernels._candidates import default_config, layers
from ocnn.nn.kernels._problem import BUCKETS, Config, Problem
from ocnn.nn.kernels._results import Result, usable_result

_HERE = Path(__file__).parent


def preset_key(problem: Problem, bucket: int) -> str:
    """Presets name no version: they are hints that hold across releases of Triton."""
    return f"{problem._replace(precision=problem.precision_class)} rows<=4^{bucket}"


def find_preset(problem: Problem, bucket: int, gpu: Gpu) -> Config | None:
    """The shipped config for this problem at the nearest row count.

    If that is far off, the untimed default is the safer guess, and spares a search all the same.
    """
    for layer in layers(gpu):
        entries = _presets().get(layer, {})
        for near in sorted(BUCKETS, key=lambda other: (abs(other - bucket), -other)):
            if result := usable_result(entries.get(preset_key(problem, near)), problem, gpu):
                return result.config if abs(near - bucket) <= 1 else default_config(problem, gpu)
    return None


def save_presets(path: Path, gpu: Gpu, results: Iterable[tuple[Problem, int, Result]]) -> None:
    """Merges (problem, bucket, result) into a file of presets for the GPU's architecture.

    A preset serves a fourfold range of rows on other people's data, so a narrow win keeps the
    default. With few rows, wins of up to a quarter came from how one row count happened to fill
    the card, and were losses of as much at another.
    """
    entries = {}
    for problem, bucket, result in results:
        margin = 1.25 if bucket <= 8 else 1.03
        is_clear = result.default_ms is None or result.default_ms >= margin * result.ms
        config = result.config if is_clear else default_config(problem, gpu)
        entries[preset_key(problem, bucket)] = {"config": config.to_mapping()}
    _cache_file.update(path, lambda saved: saved.setdefault(gpu.architecture, {}).update(entries))


@functools.cache
def _presets() -> Devices:
    paths = sorted((_HERE / "presets" / "tuned").glob("*.json"))
    return {name: e for path in paths for name, e in _cache_file.read(path)["devices"].items()}
