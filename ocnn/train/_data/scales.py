"""What a model's inputs are measured in, and bringing a file's coordinates and fields to that."""

import math
import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

import ocnn.io
from ocnn._conventions import (
    HUGE,
    LAS_INTENSITY,
    RGB,
    Limits,
    are_one_scale,
    canonical,
    intensity_scale,
    is_las,
    is_same_length,
    parse_units,
    unit_name,
)
from ocnn.train._config import Config, DataConfig

_EARTH_RADIUS = 6_378_137.0
_STRETCH_STEP, _FIRST_ROWS = 0.002, 10_000


class UnsuitableError(ValueError):
    """A file can be read, but the model would not label it rightly."""


def declared(metadata: ocnn.io.Metadata, data: DataConfig) -> ocnn.io.Metadata:
    """A file's metadata, with `data.file_unit` in place of its own units if that is set."""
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


def factors(file: ocnn.io.PointFile, data: DataConfig, unit: float | None) -> tuple[float, ...]:
    """What brings x, y and z to `unit`, or with None to the unit of x."""
    metadata = declared(file.metadata, data)
    across = metadata.unit or unit or 1.0
    up = metadata.vertical_unit if metadata.unit or unit else None
    lengths = [across, across, up or across]
    if metadata.is_web_mercator and unit:
        lengths[:2] = [across / _stretch(file)] * 2
    unit = unit or across
    return tuple(1.0 if is_same_length(length, unit) else length / unit for length in lengths)


def _stretch(file: ocnn.io.PointFile) -> float:
    """That of Web Mercator where a file lies, rounded so that its neighbours mostly share it."""
    northings = (abs(batch["y"]) for batch in file.batches(["y"], size=_FIRST_ROWS))
    known = (y[(y > 0) & (y < HUGE)] for y in northings)
    northing = next((float(np.median(y)) for y in known if len(y)), 0.0)
    exact = math.log(math.cosh(min(northing / _EARTH_RADIUS, math.pi)))
    return math.exp(_STRETCH_STEP * round(exact / _STRETCH_STEP))


class Scales(NamedTuple):
    """Each is None where it is not known, and then nothing is converted."""

    unit: float | None = None
    """The metres in a unit of length."""
    white: int | None = None
    """The value of a colour at full brightness: 1, 255 or 65535."""
    intensity: Limits | None = None
    """The intensities that mean what 0 and 65535 mean in LAS."""


def white_above(value: float) -> int:
    return next((white for white in (1, 255) if value <= white), 65535)


def white_of(colours: np.ndarray) -> int | None:
    """Judged from the values, since many LAS files hold 8 bits and PLY allows any type."""
    some = colours[:: len(colours) // 100_000 + 1]
    lit = some[some > 0]
    # A few no-data values must not decide.
    return white_above(np.quantile(lit, 0.99, method="lower")) if len(lit) else None


def intensity_of(path: Path, values: np.ndarray, stated: Sequence[Limits]) -> Limits | None:
    """Only LAS and E57 say what an intensity means."""
    if not are_one_scale(stated):
        raise UnsuitableError(
            f"{path}: its scans have intensities on different scales. Export them one to a file, "
            "or train on the field 'relative_intensity'."
        )
    if path.suffix.lower() == ".e57":
        return intensity_scale(values, stated)
    return LAS_INTENSITY if is_las(path) else None


def scales_of(
    path: Path, features: np.ndarray, names: Sequence[str], metadata: ocnn.io.Metadata
) -> Scales:
    """The scales of a file, from the (N, names) fields of some of its rows."""
    names, white, intensity = list(map(canonical, names)), None, None
    if colours := [i for i, name in enumerate(names) if name in RGB]:
        white = white_of(features[:, colours])
    if "intensity" in names:
        column = features[:, names.index("intensity")]
        intensity = intensity_of(path, column, metadata.intensity_limits)
    return Scales(metadata.unit, white, intensity)


def convert_fields(features: np.ndarray, names: Sequence[str], own: Scales, to: Scales) -> None:
    """Brings colours and intensities from a file's `own` scales to a model's, in place."""
    for name, column in zip(map(canonical, names), features.T, strict=True):
        if name in RGB and own.white and to.white and to.white != own.white:
            column *= to.white / own.white
        if name == "intensity" and own.intensity and to.intensity not in (None, own.intensity):
            (low, high), (new_low, new_high) = own.intensity, to.intensity
            column[:] = (column - low) * ((new_high - new_low) / (high - low)) + new_low
