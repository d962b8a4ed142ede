"""Bringing the coordinates of a file to the unit of a model, from what the file declares."""

import math
import shlex
from collections.abc import Iterable
from pathlib import Path

import ocnn.io
from ocnn._conventions import is_same_length, parse_units, unit_name
from ocnn.train._config import Config, DataConfig

_EARTH_RADIUS = 6_378_137.0


class UnsuitableError(ValueError):
    """A file can be read, but the model would not label it rightly."""


def declared(path: Path, data: DataConfig, columns: list[str] | None = None) -> ocnn.io.Metadata:
    """A file's metadata, with `data.file_unit` in place of its own units if that is set."""
    metadata = ocnn.io.read_metadata(path, columns=columns)
    if data.file_unit:
        unit, vertical = parse_units(data.file_unit, "data.file_unit")
        return ocnn.io.Metadata(None, unit, vertical, intensity_limits=metadata.intensity_limits)
    return metadata


def common_unit(units: Iterable[float | None]) -> float | None:
    """The unit that files declare, or metres if they declare several."""
    known = [unit for unit in units if unit]
    if not known:
        return None
    return known[0] if all(is_same_length(unit, known[0]) for unit in known) else 1.0


def depends_on_units(config: Config) -> bool:
    return config.octree.voxel_size is not None or bool(config.data.height_windows)


def check_convertible(
    path: Path, metadata: ocnn.io.Metadata, config: Config, unit: float | None
) -> None:
    """Refuses coordinates that cannot be brought to the model's `unit`."""
    if metadata.fault:
        raise UnsuitableError(
            f"{path}: {metadata.fault}. Project it onto a map. If it is on one already, give its "
            "unit: --file-unit metre, or data.file_unit in a config."
        )
    # A model without a unit takes metres as they are, but may or may not have learnt feet.
    own = metadata.unit or abs(metadata.vertical_unit or 1)
    if unit is None and depends_on_units(config) and not is_same_length(own, 1):
        name = unit_name(own)
        raise UnsuitableError(
            f"{path} has the unit {name}, and the model does not record the unit of its training "
            f"files. Name that, as with --model-unit metre or --model-unit {shlex.quote(name)}, "
            "or data.unit in a config."
        )


def factors(metadata: ocnn.io.Metadata, unit: float | None, y: float) -> list[float]:
    """What brings x, y and z to `unit`, or with None to the unit of x, near the northing `y`."""
    across = metadata.unit or unit or 1.0
    up = metadata.vertical_unit if metadata.unit or unit else None
    lengths = [across, across, up or across]
    if metadata.is_web_mercator and unit:
        lengths[:2] = [across / math.cosh(min(abs(y) / _EARTH_RADIUS, math.pi))] * 2
    unit = unit or across
    return [1.0 if is_same_length(length, unit) else length / unit for length in lengths]
