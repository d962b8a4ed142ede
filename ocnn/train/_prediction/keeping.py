"""Which label each row of a copy gets: the network's only where the network knows better."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ocnn.train._config import DataConfig
from ocnn.train._data import IGNORED, NO_LABEL, UNCLASSIFIED, to_indices, to_labels

_LAS_CODES = 256


class Delivery(NamedTuple):
    """The labels of all rows, and the masks of those that do not have the network's."""

    labels: Tensor
    kept: Tensor
    unlabelled: Tensor


def deliver(
    predicted: Tensor,
    had: Tensor | None,
    data: DataConfig,
    *,
    protects: bool,
    is_las_class: bool,
    only_from: Sequence[int] = (),
    only_to: Sequence[int] = (),
) -> Delivery:
    """Merges the network's classes with the labels that the rows had.

    Args:
        predicted: The class index of each row, or IGNORED if the network did not see it.
        had: The label of each row in the source, or NO_LABEL.
        data: Has the classes.
        protects: Whether `had` are LAS classes, which stay unless the model has them.
        is_las_class: Whether the labels go to the field `classification` of a LAS file.
        only_from: The labels in `had` that may change, even protected ones; by default all.
        only_to: The class indices that may be given; by default all.
    """
    if only_to:
        predicted = predicted.where(torch.isin(predicted, predicted.new_tensor(only_to)), IGNORED)
    if only_from and had is not None:
        predicted = predicted.where(torch.isin(had, had.new_tensor(only_from)), IGNORED)
    labels, unchosen = to_labels(predicted, data), predicted == IGNORED
    if is_las_class:
        labels[unchosen] = UNCLASSIFIED[0]
    if had is None:
        return Delivery(labels, torch.zeros_like(unchosen), unchosen)
    is_label = (had >= 0) & (had < _LAS_CODES) if is_las_class else had != NO_LABEL
    kept = unchosen & is_label
    if protects:
        is_classified = is_label & ~torch.isin(had, had.new_tensor(UNCLASSIFIED))
        indices = to_indices(had, data)
        if not only_from:
            kept |= is_classified & (indices == IGNORED)
        # Of a class with several labels, the file's is the more exact: 5, and not "3, 4 or 5".
        labels = had.where(is_classified & (indices == predicted), labels)
    return Delivery(had.where(kept, labels), kept, unchosen & ~kept)
