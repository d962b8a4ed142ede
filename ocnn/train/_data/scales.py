"""What a model's inputs are measured in, and bringing the fields of another file to that."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

import ocnn.io
from ocnn._conventions import (
    LAS_INTENSITY,
    RGB,
    Limits,
    are_one_scale,
    canonical,
    intensity_scale,
    is_las,
)
from ocnn.train._data.units import UnsuitableError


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
