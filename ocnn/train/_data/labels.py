"""Between the labels in files and the network's class indices.

A batch has few kinds of row, so rules about labels run once for a kind and not for each row.
"""

import itertools
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ocnn._conventions import USUAL_LABEL_FIELDS, canonical, is_las
from ocnn.train._config import Config, DataConfig

IGNORED = -1
"""The class index of a point that is left out of the loss and the scores."""
NO_LABEL = torch.iinfo(torch.int64).min
"""Stands for NaN among the labels of a file."""
UNCLASSIFIED, _NOISE = (0, 1), (7, 18)
"""The classes of LAS for points that nobody has classified, and for noise."""
_MOST_NAMED = 10

_WIDEST_TABLE = 2**18


def to_indices(labels: torch.Tensor, data: DataConfig) -> torch.Tensor:
    """The class index of each label, or IGNORED for a label of no class."""
    pairs = sorted((label, i) for i, group in enumerate(data.classes.values()) for label in group)
    known, indices = torch.tensor(pairs).T.contiguous()
    slots = torch.searchsorted(known, labels.contiguous()).clamp_(max=len(known) - 1)
    return indices[slots].masked_fill_(known[slots] != labels, IGNORED)


def noise_codes(config: Config) -> list[int]:
    """The codes of noise in LAS, apart from any that a segmenter has learnt as a class."""
    learnt = _listed(config.data) if config.task != "classification" else ()
    return [code for code in _NOISE if code not in learnt]


def is_unclassified(path: Path, labels: torch.Tensor, config: Config) -> bool:
    """Whether a LAS file has, besides noise, only the codes of points that nobody classified."""
    data = config.data
    return (
        is_las(path)
        and not data.trust_unclassified
        and canonical(data.label_field or "classification") == "classification"
        # A model of just these two codes has given them a meaning of its own.
        and not _listed(data) <= {*UNCLASSIFIED}
        and bool(torch.isin(labels, labels.new_tensor([*UNCLASSIFIED, *noise_codes(config)])).all())
    )


def _listed(data: DataConfig) -> set[int]:
    return set(itertools.chain(*data.classes.values()))


def add_up(labels: torch.Tensor, counts: torch.Tensor) -> Counter[int]:
    """The sum of the `counts` of each label, in the order of the labels."""
    values, index = labels.unique(return_inverse=True)
    totals = torch.zeros_like(values).index_add_(0, index, counts)
    return Counter(dict(zip(values.tolist(), totals.tolist(), strict=True)))


def unlisted_labels(labels: torch.Tensor, counts: torch.Tensor, data: DataConfig) -> dict[int, int]:
    """The number of points of each label that is of no class, unless the config ignores it."""
    if data.ignore_unlisted:
        return {}
    is_unlisted = to_indices(labels, data) == IGNORED
    found = add_up(labels[is_unlisted], counts[is_unlisted])
    return {label: n for label, n in found.items() if label not in (*data.ignore, NO_LABEL)}


def class_indices(
    path: Path, labels: torch.Tensor, counts: torch.Tensor, config: Config
) -> torch.Tensor:
    """`to_indices` for all the labels of a training file, which must be fit to train on."""
    indices = to_indices(labels, config.data)
    if unlisted := unlisted_labels(labels, counts, config.data):
        raise UnlistedLabelsError.of({path: unlisted})
    if is_unclassified(path, labels, config) and (indices != IGNORED).any():
        raise ValueError(
            f"{path} has only the classes 0 and 1, as if it was never classified. Move it out of "
            "the data set, or if those are its true labels, set data.trust_unclassified=true."
        )
    return indices


def describe_unlisted(found: dict[Path, dict[int, int]]) -> str:
    """Lists what `unlisted_labels` has found in some files: which labels, how often and where."""
    labels = sorted(set().union(*found.values()))
    details = []
    for label in labels[:_MOST_NAMED]:
        files = [path for path in found if label in found[path]]
        detail = f"{label} is on {sum(found[path][label] for path in files):,} points"
        if len(found) > 1:
            detail += f" of {files[0]}" + (f" and {len(files) - 1} more" if files[1:] else "")
        details.append(detail)
    return f"{labels[: 4 * _MOST_NAMED]} ({'; '.join(details)})"


class UnlistedLabelsError(ValueError):
    """Files have labels that are neither of a class nor ignored."""

    found: dict[Path, dict[int, int]]
    """For each file, the number of points with each such label."""

    @classmethod
    def of(cls, found: dict[Path, dict[int, int]], note: str = "") -> "UnlistedLabelsError":
        first, listing = next(iter(found)), describe_unlisted(found)
        if len(found) > 1:
            own = sorted(found[first])[:_MOST_NAMED]
            listing = f"{own}. In all, {len(found)} files have {listing}"
        error = cls(
            f"{first} has labels that the config does not list: {listing}. Add them to "
            f"data.classes or data.ignore, or set data.ignore_unlisted=true.{note}"
        )
        error.found = found
        return error


def check_labels_are_not_input(data: DataConfig) -> None:
    """Refuses `data.fields` that name the labels, in any spelling that a file reader accepts."""
    label_fields = [canonical(data.label_field)] if data.label_field else USUAL_LABEL_FIELDS
    for name in data.fields:
        if canonical(name) in label_fields:
            raise ValueError(
                f"data.fields holds the labels ({name!r}), which would give the network the "
                "answer. Remove that field, or set data.label_field."
            )


def to_labels(indices: torch.Tensor, data: DataConfig) -> torch.Tensor:
    """The first label of each class. IGNORED becomes the lowest label that is of no class."""
    taken = _listed(data)
    spare = next(label for label in itertools.count() if label not in taken)
    return torch.tensor([*(group[0] for group in data.classes.values()), spare])[indices]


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
