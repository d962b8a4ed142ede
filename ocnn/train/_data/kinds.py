"""The few kinds of row in a batch, so that rules about labels run once for a kind and not a row."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ocnn.train._config import Config
from ocnn.train._data.labels import noise_codes

_WIDEST_TABLE = 2**18


class Kinds(NamedTuple):
    """Each tensor has a value for each kind."""

    counts: Tensor
    kept: Tensor
    """Whether a network may see it. The others lack a value, or are withheld and so as deleted."""
    labels: Tensor | None
    """`NO_LABEL` stands for NaN."""
    codes: Tensor | None
    """The LAS classes, whatever field the labels are in."""

    @staticmethod
    def joined(parts: Sequence["Kinds"]) -> "Kinds":
        columns = zip(*parts, strict=True)
        return Kinds._make(None if c[0] is None else torch.cat(c) for c in columns)

    def take(self, index: Tensor) -> "Kinds":
        return Kinds._make(None if values is None else values[index] for values in self)

    def noise(self, config: Config) -> Tensor:
        """The mask of those that LAS calls noise, unless the model has such a label."""
        if self.codes is None:
            return torch.zeros_like(self.kept)
        return torch.isin(self.codes, self.codes.new_tensor(noise_codes(config)))


def distinct(values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """What `np.unique` gives with the inverse and the counts, without a sort if it can."""
    if values.dtype.kind not in "iu" or not len(values):
        return np.unique(values, return_inverse=True, return_counts=True)
    low = values.min()
    if int(values.max()) - int(low) >= _WIDEST_TABLE:
        return np.unique(values, return_inverse=True, return_counts=True)
    offsets = np.subtract(values, low, dtype=np.int64, casting="unsafe")
    counts = np.bincount(offsets)
    found = np.flatnonzero(counts)
    return (
        found.astype(values.dtype) + low,
        ((counts > 0).cumsum() - 1).take(offsets),
        counts[found],
    )


def combinations(
    columns: Sequence[tuple[np.ndarray, int]],
) -> tuple[list[Tensor], np.ndarray, Tensor]:
    """`distinct` over rows of several indices, each of which comes with the length of its range."""
    joint = columns[0][0].astype(np.int64)
    for index, length in columns[1:]:
        joint *= length
        joint += index
    found, inverse, counts = distinct(joint)
    parts = np.unravel_index(found, [max(length, 1) for _, length in columns])
    return [torch.from_numpy(part.copy()) for part in parts], inverse, torch.from_numpy(counts)
