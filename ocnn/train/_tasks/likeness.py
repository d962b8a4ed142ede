"""What a model knows of its training files, and noticing that a cloud is unlike them.

Each field has a range. The spacing of the points is what remains for files that declare no unit,
and for those of another density.
"""

from collections.abc import Iterable, Iterator, Sequence
from statistics import median
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ocnn._conventions import HUGE
from ocnn.train._data import Specimen

# A lone value is an extreme if its gap to the others is this many times their range.
_EXTREME_GAP = 20
# Values such as -999 and -9999 can lie closer than that to a field that is never negative.
_NEGATIVE_EXTREME = -999
# The network gets it this many widths of that range beyond them.
_EXTREME_WIDTHS = 3
# A few strange values change few labels. More are a sign of other units, or of another sensor.
_STRANGE_SHARE = 0.01
# A field is on another scale if nearly all of it is this factor below the median of every training
# file, or most of it that factor above nearly all of theirs.
_FAINTER, _STRONGER = 3, 1.5
_MOST, _NEARLY_ALL = 0.75, 0.98
# A conversion of colours or intensities moves the ends of a range by less than this share.
_ROUNDING = 1e-3
_SAMPLED_VALUES = 50_000

_BLOCK_POINTS, _PROBES, _NEIGHBOUR = 10_000, 64, 4
# Feet and metres differ by 3.3, and a survey's own tiles by far less.
_TOLERATED_RATIO = 2.5
# A smaller cloud may be a sliver at the edge of a survey, so only a gross difference counts.
_TELLING_POINTS, _GROSS_RATIO = 500, 20
# Beyond this spacing in voxels, most points have no neighbour within a convolution's reach.
_SPARSEST = 4


class FieldRange(NamedTuple):
    """What a model knows of one field."""

    low: float
    high: float
    """Between these the network gets a value as it is. Any other would swamp its neighbours."""
    below: float
    above: float
    """What it gets for a value beyond them."""
    least: float
    """The lowest median magnitude of a training file."""
    greatest: float
    """The magnitude that nearly all values of every training file stay within."""
    extremes: Sequence[float] = ()
    """The values of training that lie beyond `low` and `high`, such as that of saturation."""
    is_measured: bool = True
    """False if it was derived from the mean and the standard deviation."""

    @property
    def seen(self) -> tuple[float, float]:
        """The range of training, which `low` and `high` extend by its width on either side."""
        width = (self.high - self.low) / 3
        return self.low + width, self.high - width

    def joined(self, earlier: "FieldRange") -> "FieldRange":
        """This range, with what the network has learnt in an earlier training."""
        if not earlier.is_measured:
            return self
        low, high = min(self.low, earlier.low), max(self.high, earlier.high)
        usual = min(self.least, earlier.least), max(self.greatest, earlier.greatest)
        stand_ins = min(low, self.below, earlier.below), max(high, self.above, earlier.above)
        return FieldRange(low, high, *stand_ins, *usual, [*self.extremes, *earlier.extremes])


class FieldRanges(nn.Module):
    """A `FieldRange` for each of `data.fields`, or none until they are measured or loaded."""

    _limits: Tensor | None

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__()
        self.names = list(names)
        self.ranges: list[FieldRange] = []
        # It is not in the state dict, so that the weights of any version load into any task.
        self.register_buffer("_limits", None, persistent=False)

    def set(self, ranges: Iterable[FieldRange], device: torch.device) -> None:
        self.ranges = list(ranges)
        limits = [field[:4] for field in self.ranges]
        self._limits = (
            torch.tensor(limits, dtype=torch.float32, device=device).T if limits else None
        )

    def limited(self, features: Tensor) -> Tensor:
        """The fields as the network gets them, and the heights that follow them."""
        if self._limits is None:
            return features
        fields, heights = features[:, : len(self.names)], features[:, len(self.names) :]
        low, high, below, above = self._limits.to(fields.device)
        return torch.cat(
            [fields.where(fields >= low, below).where(~(fields > high), above), heights], 1
        )

    def faults(self, fields: Tensor) -> Iterator[str]:
        """A sentence on each column of one cloud's `fields` that is unlike those of training."""
        for name, known, values in zip(self.names, self.ranges, fields.T, strict=False):
            # A field that never varied has taught the network nothing, and is kept from it.
            if known.low < known.high and (fault := _fault(repr(name), _sample(values), known)):
                yield fault


def _fault(name: str, values: Tensor, known: FieldRange) -> str | None:
    ordinary = _without(values, known.extremes)
    strange = ordinary[~((ordinary >= known.low) & (ordinary <= known.high))]
    if len(strange) > max(_STRANGE_SHARE * len(values), 1):
        return (
            f"{len(strange) / len(values):.0%} of {name}, such as {strange[0]:g}, is far beyond "
            f"the values of training, which hardly exceeded {known.greatest:.3g} in magnitude"
        )
    if not len(ordinary):
        return None
    lower, _, upper = _magnitudes(ordinary)
    if _FAINTER * upper < known.least:
        return (
            f"{name} hardly exceeds {upper:.3g}, and had a median of {known.least:.3g} in training"
        )
    if lower > _STRONGER * known.greatest > 0:
        return (
            f"{name} is mostly beyond {lower:.3g}, and stayed within {known.greatest:.3g} in "
            "training"
        )
    first, last = known.seen
    slack = _ROUNDING * (last - first + abs(last))
    if ((ordinary < first - slack) | (ordinary > last + slack)).sum() > _MOST * len(values):
        return f"{name} is mostly outside its range in training, {first:.3g} to {last:.3g}"
    return None


def measure_ranges(tables: Iterable[Tensor]) -> list[FieldRange]:
    """The ranges of the columns of the training files' (N, fields) features."""
    files = [[(_ends(column), _sample(column).clone()) for column in table.T] for table in tables]
    return [_range(*zip(*found, strict=True)) for found in zip(*files, strict=True)]


def _range(ends: Sequence[Tensor], samples: Sequence[Tensor]) -> FieldRange:
    """Saturation and a no-data marker look alike. Both are brought near, and stay distinct."""
    values = torch.cat(list(ends)).unique().tolist()
    extremes = [value for value in values if not abs(value) < HUGE]
    values = [value for value in values if abs(value) < HUGE] or [0.0]
    # The highest value is left out of the range at first, since it may be an extreme too.
    if len(values) > 3:
        gap, width = values[1] - values[0], values[-2] - values[1]
        if gap > _EXTREME_GAP * width or (values[0] <= _NEGATIVE_EXTREME and values[1] >= 0):
            extremes.append(values.pop(0))
    if len(values) > 3 and values[-1] - values[-2] > _EXTREME_GAP * (values[-2] - values[0]):
        extremes.append(values.pop())
    width = (values[-1] - values[0]) or float(bool(extremes))
    low, high = values[0] - width, values[-1] + width
    found = [_magnitudes(kept) for kept in (_without(x, extremes) for x in samples) if len(kept)]
    least = min((median for _, median, _ in found), default=0.0)
    greatest = max((upper for *_, upper in found), default=0.0)
    below = values[0] - _EXTREME_WIDTHS * width if min(extremes, default=low) < low else low
    above = values[-1] + _EXTREME_WIDTHS * width if max(extremes, default=high) > high else high
    return FieldRange(low, high, below, above, least, greatest, extremes)


def _ends(column: Tensor) -> Tensor:
    """The three lowest and the three highest distinct values, some of which may repeat."""
    ends = []
    for _ in range(3):
        if len(column):
            low, high = column.aminmax()
            ends += [low, high]
            column = column[(column > low) & (column < high)]
    return torch.stack(ends)


def _without(values: Tensor, extremes: Sequence[float]) -> Tensor:
    return values[~torch.isin(values, values.new_tensor(extremes))]


def _magnitudes(values: Tensor) -> list[float]:
    """Those that a quarter, half and nearly all of `values` stay within."""
    shares = values.new_tensor([1 - _MOST, 0.5, _NEARLY_ALL])
    return values.abs().nanquantile(shares, interpolation="nearest").tolist()


def _sample(values: Tensor) -> Tensor:
    if len(values) <= _SAMPLED_VALUES:
        return values
    # A regular stride could fall on one beam or one return of a scanner only.
    generator = torch.Generator().manual_seed(0)
    return values[torch.randint(len(values), (_SAMPLED_VALUES,), generator=generator)]


class Spacing(NamedTuple):
    """The least and the greatest `point_spacing` of the training files, and their usual height."""

    least: float
    greatest: float
    height: float = 0.0


def point_spacing(xyz: Tensor) -> float | None:
    """The median distance to a point's fourth neighbour, or None if there are too few points.

    It is measured in the middle of a large cloud, so that it costs little beside the network.
    """
    middle = xyz[:: len(xyz) // _BLOCK_POINTS + 1].median(0).values
    if len(xyz) > _BLOCK_POINTS:
        reach = torch.cat([(part - middle).abs().amax(1).float() for part in xyz.split(2**20)])
        xyz = xyz[reach.topk(_BLOCK_POINTS, largest=False).indices]
    block = (xyz - middle).double().cpu()
    if len(block) <= _NEIGHBOUR:
        return None
    probes = block[:: len(block) // _PROBES + 1]
    distances = torch.cdist(probes, block, compute_mode="donot_use_mm_for_euclid_dist")
    # A point is no neighbour of itself or of its duplicates.
    distances[distances == 0] = torch.inf
    spacing = distances.kthvalue(_NEIGHBOUR, 1).values.median()
    return float(spacing) if spacing.isfinite() else None


def measure_spacing(specimens: Iterable[Specimen]) -> Spacing | None:
    pairs = ((point_spacing(file.patch), _height(file.sample.points)) for file in specimens)
    found = [(spacing, height) for spacing, height in pairs if spacing]
    if not found:
        return None
    spacings, heights = zip(*found, strict=True)
    return Spacing(min(spacings), max(spacings), median(heights))


def spacing_fault(
    xyz: Tensor,
    patch: Tensor | None,
    trained_on: Spacing,
    voxel_size: float | None,
    has_unit: bool,
    knows_unit: bool,
) -> str | None:
    """A sentence on the spacing, if it shows other units or too few points for the network.

    `has_unit` holds if the file declares its unit, and `knows_unit` if the model records one. If
    `xyz` is a thin sample, `patch` has all the points of some part.
    """
    if (spacing := point_spacing(xyz if patch is None else patch)) is None:
        return None
    limit = _TOLERATED_RATIO if len(xyz) >= _TELLING_POINTS else _GROSS_RATIO
    is_sparse = spacing > limit * trained_on.greatest
    if has_unit:
        is_sparse &= len(xyz) >= _TELLING_POINTS and spacing > _SPARSEST * (voxel_size or torch.inf)
    # Voxels even out a higher density. In a larger unit, things are lower too.
    denser = 0 if has_unit and knows_unit else trained_on.least / spacing
    is_shrunk = denser > _GROSS_RATIO or (denser > limit and 2 * _height(xyz) < trained_on.height)
    if not (is_sparse or is_shrunk):
        return None
    return (
        f"its points are about {spacing:.3g} apart, and those of training were "
        f"{trained_on.least:.3g} to {trained_on.greatest:.3g}, so it has other units or another "
        "density"
    )


def _height(xyz: Tensor) -> float:
    z = xyz[:: len(xyz) // _BLOCK_POINTS + 1, 2].cpu().double()
    return float(z.quantile(0.99) - z.quantile(0.01))
