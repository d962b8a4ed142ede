"""The values that each input field had in training, and what is done with very different ones."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ocnn._conventions import HUGE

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
