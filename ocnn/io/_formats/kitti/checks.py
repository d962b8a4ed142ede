"""Checks the guesses that a file without a header needs: its type of number and its row width."""

from collections.abc import Sequence

import numpy as np

from ocnn.io._core import NAME_THE_COLUMNS, fits

_SAMPLE_SIZE = 4096
_WIDTHS = range(3, 17)
# The share of the variance by which another width must explain the values better. A multiple of
# the width needs more, as it also picks up the alternating beams and returns of a real scanner.
_MARGIN = 0.03
_MARGIN_OF_A_MULTIPLE = 0.2


def check_float32(coordinates: Sequence[np.ndarray]) -> None:
    """Refuses coordinates that are pieces of other numbers, such as the halves of float64."""
    if not coordinates:
        return
    sizes = abs(np.stack([axis[:: 1 + len(axis) // _SAMPLE_SIZE] for axis in coordinates]))
    with np.errstate(invalid="ignore"):
        # The largest float32 is a common no-data value, and cos(90°) leaves about 1e-17.
        absurd = ((sizes > 1e12) & (sizes < 3e38)) | ((sizes > 0) & (sizes < 1e-30))
        # The low half of a float64 with few digits is zero.
        has_empty_halves = sizes.shape[1] >= 10 and not sizes[::2].any() and sizes.any()
    if absurd.mean() > 0.02 or has_empty_halves:
        raise ValueError(
            "its values are no coordinates when read as little-endian float32. If they are "
            "float64 or integers, save them with .astype('<f4').tofile(...), or as NPY."
        )


def check_width(rows: np.ndarray) -> None:
    """Refuses rows whose width was taken from the suffix, if their values suggest another."""
    values, width = rows.ravel(), rows.shape[1]
    if width == 4 and _has_ring_column(values):
        raise ValueError(
            "every fifth value is a small whole number, as in a nuScenes scan. "
            f"Give it the suffix .pcd.bin, or {NAME_THE_COLUMNS}."
        )
    scores = _scores(values)
    noise = {other: 3 * other / min(len(values), _SAMPLE_SIZE) for other in scores}
    likelier = [
        other
        for other, score in scores.items()
        if score - scores[width] - noise[other]
        > (_MARGIN if other % width else _MARGIN_OF_A_MULTIPLE)
    ]
    if likelier:
        # A multiple of the true width scores at least as well as that width does.
        best = max(likelier, key=lambda other: scores[other] - noise[other])
        candidates = " or ".join(str(other) for other in likelier if best % other == 0)
        raise ValueError(
            f"its suffix stands for {width} values a point, but they seem to come in rows of "
            f"{candidates}. To read it, {NAME_THE_COLUMNS}."
        )
    looks_alike = len(rows) >= 25 and scores[width] < _MARGIN + noise[width]
    if looks_alike and 3 in scores and not _is_intensity(rows[:, 3]):
        raise ValueError(
            "its fourth column looks like a coordinate and not like an intensity, so it may have "
            f"3 values a point instead of {width}. To read it, {NAME_THE_COLUMNS}."
        )


def _scores(values: np.ndarray) -> dict[int, float]:
    """For each width that gives whole rows, how much a value's column says about the value.

    That is the share of the variance of ranks that lies between the columns, for the values and
    for their magnitudes. A wrong width mixes quantities in each column, which lowers the share.
    """
    places = np.arange(len(values)) if len(values) <= _SAMPLE_SIZE else _sample(len(values))
    ranks = [_standard_ranks(part) for part in (values[places], abs(values[places]))]
    scores = {}
    for width in _WIDTHS:
        if len(values) % width == 0:
            columns = places % width
            counts = np.bincount(columns).clip(1)
            between = max((np.bincount(columns, part) ** 2 / counts).sum() for part in ranks)
            scores[width] = float(between) / len(places)
    return scores


def _sample(count: int) -> np.ndarray:
    # A regular stride could fall on one column only.
    return np.random.default_rng(0).integers(count, size=_SAMPLE_SIZE)


def _standard_ranks(values: np.ndarray) -> np.ndarray:
    """Ranks with mean 0 and variance 1. Equal values share their rank."""
    _, groups, counts = np.unique(values, return_inverse=True, return_counts=True)
    ranks = (counts.cumsum() - counts / 2)[groups]
    return (ranks - ranks.mean()) / (ranks.std() or 1)


def _is_intensity(values: np.ndarray) -> bool:
    """Whether `values` are fractions of one, as in KITTI, or the counts that a scanner reports."""
    with np.errstate(invalid="ignore"):
        return not ((values < 0) | (values > 1)).any() or fits(np.dtype("u2"), values)


def _has_ring_column(values: np.ndarray) -> bool:
    """One nuScenes scan in four has a size that suits KITTI as well."""
    if len(values) % 5 or len(values) < 100:
        return False
    byte = np.dtype("u1")
    return fits(byte, values[4::5]) and not fits(byte, values[::5])
