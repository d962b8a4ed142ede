"""Between the labels in files and the network's class indices."""

import itertools
from pathlib import Path

import torch

from ocnn.io._formats import FORMATS
from ocnn.io._names import canonical
from ocnn.train._config import DataConfig

IGNORED = -1


def to_indices(labels: torch.Tensor, data: DataConfig) -> torch.Tensor:
    """The class index of each label, or IGNORED for a label of no class."""
    pairs = sorted((label, i) for i, group in enumerate(data.classes.values()) for label in group)
    known, indices = torch.tensor(pairs).T.contiguous()
    slots = torch.searchsorted(known, labels.contiguous()).clamp_(max=len(known) - 1)
    return indices[slots].masked_fill_(known[slots] != labels, IGNORED)


def check_listed(labels: torch.Tensor, data: DataConfig, path: Path) -> None:
    """Refuses a file with `labels` of no class, unless the config ignores them."""
    unlisted = sorted(set(labels.unique().tolist()) - set(data.ignore))
    if unlisted and not data.ignore_unlisted:
        raise ValueError(
            f"{path} has labels that the config does not list: {unlisted[:20]}. Add them to "
            "data.classes or data.ignore, or set data.ignore_unlisted=true."
        )


def check_labels_are_not_input(data: DataConfig) -> None:
    """Refuses `data.fields` that name the labels, in any spelling that a file reader accepts."""
    usual = {file_format.label_field for file_format in FORMATS.values()}
    label_fields = {canonical(data.label_field)} if data.label_field else usual
    for name in data.fields:
        if canonical(name) in label_fields:
            raise ValueError(
                f"data.fields holds the labels ({name!r}), which would give the network the "
                "answer. Remove that field, or set data.label_field."
            )


def to_labels(indices: torch.Tensor, data: DataConfig) -> torch.Tensor:
    """The first label of each class. IGNORED becomes the lowest label that is of no class."""
    taken = set(itertools.chain(*data.classes.values()))
    spare = next(label for label in itertools.count() if label not in taken)
    return torch.tensor([*(group[0] for group in data.classes.values()), spare])[indices]
