"""The values that each input field had in training, and what is done with very different ones."""

import warnings
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from ocnn.train._data import warn_of_cloud

# A checkpoint of version 1 holds only each field's mean and standard deviation. Real data has long
# tails, so such a model keeps values up to the second limit, and warns from the first.
_SUSPECT_DEVIATIONS, _USABLE_DEVIATIONS = 20, 1000
# A lone value counts as a no-data marker if its gap to the others is this many times their range.
_MARKER_GAP = 20
# Markers such as -999 and -9999 can lie closer than that to a field that is never negative.
_NEGATIVE_MARKER = -999
_HUGE = 1e30


class FieldRanges(nn.Module):
    """The lowest and highest training value of each of `data.fields`.

    A value that lies further outside that range than the range is wide is no data to the network.
    Left as it is, it would change the labels of every point within the network's reach.
    """

    bounds: Tensor | None

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__()
        self.names = list(names)
        # It is not in the state dict, so that the weights of any version load into any task.
        self.register_buffer("bounds", None, persistent=False)

    def measure(self, tables: Iterable[Tensor]) -> None:
        """Takes the ranges from the (N, fields) features of the training files."""
        ends: list[list[Tensor]] = [[] for _ in self.names]
        for table in tables:
            for found, column in zip(ends, table.T, strict=True):
                found.append(_ends(column))
        pairs = map(_range_without_markers, self.names, map(torch.cat, ends))
        self.bounds = torch.tensor(list(pairs)).T

    def widen(self, index: int, low: float, high: float) -> None:
        """Extends the range of one field by the range that it had in an earlier training."""
        assert self.bounds is not None
        self.bounds[0, index].clamp_(max=low)
        self.bounds[1, index].clamp_(min=high)

    def moments(self, features: Tensor) -> Tensor:
        """(2, columns): the variance and mean without no data, or NaN if a column has only that."""
        values = features.to(torch.float64, copy=True)
        if self.bounds is not None:
            fields = values[:, : len(self.names)]
            low, high = self.bounds.to(fields.device)
            fields[(fields < low) | (fields > high)] = torch.nan
        mean = values.nanmean(0)
        return torch.stack([(values - mean).square().nanmean(0), mean])

    def standardise(self, features: Tensor, mean: Tensor, std: Tensor) -> Tensor:
        """Scales the fields and the heights that follow them. No data becomes the mean, 0."""
        scaled = (features - mean) / std
        if count := len(self.names):
            usable = self._usable(features[:, :count], mean[:count], std[:count])
            scaled = torch.cat([scaled[:, :count].where(usable, 0), scaled[:, count:]], 1)
        return scaled

    def _usable(
        self, fields: Tensor, mean: Tensor, std: Tensor, deviations: float = _USABLE_DEVIATIONS
    ) -> Tensor:
        """The mask of the values that are near enough to those of training. NaN is not."""
        if self.bounds is None:
            return (fields - mean).abs() <= deviations * std
        low, high = self.bounds.to(fields.device)
        return (fields >= low - (high - low)) & (fields <= high + (high - low))

    def check(self, fields: Tensor, mean: Tensor, std: Tensor) -> None:
        """Warns of each column of one cloud's `fields` that is unlike those of training."""
        mean, std = (values[: len(self.names)].to(fields.device) for values in (mean, std))
        usable = self._usable(fields, mean, std, _SUSPECT_DEVIATIONS)
        for i, name in enumerate(self.names):
            if len(far := fields[:, i][~usable[:, i]]):
                warn_of_cloud(
                    f"{len(far):,} of {len(fields):,} values of {name!r}, such as {far[0]:g}, are "
                    f"far from those of training, {self._describe(i, mean, std)}. If they are not "
                    "no-data values, the labels are unreliable: convert the field to the units "
                    "of training."
                )
            # Values in much smaller units, such as 8-bit colours for 16-bit ones, stay in range.
            elif 3 * mean[i].abs() > std[i] and 20 * fields[:, i].abs().max() < mean[i].abs():
                warn_of_cloud(
                    f"no value of {name!r} is beyond {fields[:, i].abs().max():g}, far below those "
                    f"of training, {self._describe(i, mean, std)}. If the field is empty or in "
                    "other units, the labels are unreliable: convert it to the units of training."
                )

    def _describe(self, i: int, mean: Tensor, std: Tensor) -> str:
        if self.bounds is None:
            return f"which had a mean of {mean[i]:g} and a standard deviation of {std[i]:g}"
        return f"which ran from {self.bounds[0, i]:g} to {self.bounds[1, i]:g}"


def _ends(column: Tensor) -> Tensor:
    """The three lowest and the three highest distinct values, some of which may repeat."""
    ends = []
    for _ in range(3):
        if len(column):
            low, high = column.aminmax()
            ends += [low, high]
            column = column[(column > low) & (column < high)]
    return torch.stack(ends)


def _range_without_markers(name: str, ends: Tensor) -> tuple[float, float]:
    values = ends.unique().tolist()
    markers = [value for value in values if not abs(value) < _HUGE]
    values = [value for value in values if abs(value) < _HUGE] or [0.0]
    # The highest value is left out of the range at first, since it may be a marker too.
    if len(values) > 3:
        gap, width = values[1] - values[0], values[-2] - values[1]
        if gap > _MARKER_GAP * width or (values[0] <= _NEGATIVE_MARKER and values[1] >= 0):
            markers.append(values.pop(0))
    if len(values) > 3 and values[-1] - values[-2] > _MARKER_GAP * (values[-2] - values[0]):
        markers.append(values.pop())
    if markers:
        warnings.warn(
            f"In the training files, {name!r} runs from {values[0]:g} to {values[-1]:g} apart from "
            f"{', '.join(f'{marker:g}' for marker in markers)}, which is taken for no data.",
            stacklevel=2,
        )
    return values[0], values[-1]
