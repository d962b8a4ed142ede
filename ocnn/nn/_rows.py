"""Which rows a layer reads and writes, and which rows belong to each sample of a batch.

`deferrable` asks for the former. Global pooling and the norms sum over the latter.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ocnn._ops import suits_row_kernels
from ocnn._runtime import Level, RowsOfCall
from ocnn._support import ShapeError, is_same_size
from ocnn.octree import Octree
from ocnn.octree._levels import derived, level_keys, level_record

_MAX_BINS = 64
_MAX_PARTIAL_SUMS = 4096
# Up to about this many rows a sample, one Triton program for each beats the launches of `Samples`.
_MAX_ROWS_PER_PROGRAM = 8192
_plain_batch_id = Octree.batch_id


def to_depth(change: int | None) -> Callable[..., RowsOfCall]:
    """For a function of (data, octree, depth, nempty). With None, its result has a fixed shape."""

    def rows(data: Tensor, octree: Octree, depth: int, nempty: bool = False) -> RowsOfCall:
        written = None if change is None else Level(octree, depth + change, nempty)
        return [(data, Level(octree, depth, nempty))], [written]

    return rows


def between_modes(nempty: bool) -> Callable[..., RowsOfCall]:
    """For a function that goes from the rows of this mode to those of the other."""

    def rows(data: Tensor, octree: Octree, depth: int, val: Any = None) -> RowsOfCall:
        return [(data, Level(octree, depth, nempty))], [Level(octree, depth, not nempty)]

    return rows


def window_ends(octree: Octree, depth: int, stride: int, nempty: bool) -> tuple[Level, Level]:
    """The rows that a neighbour table names, and its own."""
    named = Level(octree, depth, nempty)
    return named, named if stride == 1 else Level(octree, depth - 1, True)


class Samples(NamedTuple):
    """Which sample each of N rows belongs to. The rows may come in any order.

    Each sample has several partial sums, called bins, and its rows go to them in turn. A single
    sum would lose digits, and would make all of a GPU's threads wait for one address. Rows of
    padding belong to one more sample, whose sum is dropped.
    """

    bin_of_row: Tensor  # (N,): sample * bins + the row's bin within the sample
    bins: int
    sizes: Tensor  # (B, 1) int64: rows per sample

    def sum(self, data: Tensor) -> Tensor:
        """(N, C) -> (B, C), in the dtype of `data`."""
        batch_size, channels = self.sizes.shape[0], data.shape[1]
        partial = data.new_zeros((batch_size + 1) * self.bins, channels)
        partial.index_add_(0, self.bin_of_row, data)
        return partial.view(batch_size + 1, self.bins, channels).sum(1)[:-1]

    def spread(self, values: Tensor) -> Tensor:
        """(B, C) -> (N, C): each row gets the values of its sample. The transpose of `sum`."""
        per_bin = pad(values, (0, 0, 0, 1)).unsqueeze(1).expand(-1, self.bins, -1).flatten(0, 1)
        return per_bin.index_select(0, self.bin_of_row)


def samples_of(data: Tensor, octree: Octree, depth: int, nempty: bool | None) -> Samples:
    """The samples of the rows of `data`; with `nempty=None`, of whichever rows it has."""
    _check_tensor(data)
    for mode in (True, False) if nempty is None else (nempty,):
        samples = _samples(octree, depth, mode)
        if nempty is None and is_same_size(samples.bin_of_row.shape[0], data.shape[0]):
            break
    check_one_id_per_row(data, samples.bin_of_row, depth, mode)
    if data.dim() != 2:
        raise ShapeError(f"Features must have shape (rows, channels), not {tuple(data.shape)}.")
    return samples


def sorted_keys(data: Tensor, octree: Octree, depth: int, nempty: bool) -> Tensor | None:
    """The keys of the rows of `data`, if a kernel may find the samples by searching them."""
    # A subclass may define rows of its own.
    if type(octree) is not Octree or "batch_id" in vars(octree) or not isinstance(data, Tensor):
        return None
    if not suits_row_kernels(data) or not (level := level_record(octree, depth)).suits_kernels():
        return None
    rows, samples = data.shape[0], octree.batch_nnum.shape[1]
    if rows != level.rows(nempty) or data.device != level.keys.device:
        return None
    if samples != octree.batch_size or rows > samples * _MAX_ROWS_PER_PROGRAM:
        return None
    return level_keys(octree, depth, nempty)


def check_one_id_per_row(data: Tensor, batch_id: Tensor, depth: int, nempty: bool) -> None:
    """Stands in for `check_rows` where a subclass of Octree may define rows of its own."""
    _check_tensor(data)
    if data.shape[0] != batch_id.shape[0]:
        raise ShapeError(
            f"The features have {data.shape[0]} rows, but there are {batch_id.shape[0]} batch ids "
            f"at depth {depth} with nempty={nempty}. Check the depth and nempty of this layer."
        )
    if data.device != batch_id.device:
        raise ValueError(
            f"The features are on {data.device} but the octree is on {batch_id.device}. "
            "Move one of them with .to(device)."
        )


def _check_tensor(data: Tensor) -> None:
    if not isinstance(data, Tensor):
        raise TypeError(f"Features must be a tensor (rows, channels), not {type(data).__name__}.")


def _samples(octree: Octree, depth: int, nempty: bool) -> Samples:
    batch_size = int(octree.batch_size)
    bins = max(1, min(_MAX_BINS, _MAX_PARTIAL_SUMS // batch_size))

    def build() -> Samples:
        batch_id = octree.batch_id(depth, nempty).long()
        row = torch.arange(batch_id.shape[0], device=batch_id.device)
        bin_of_row = torch.add(row % bins, batch_id, alpha=bins)
        # Not bincount, which waits for the device to learn the size of its result.
        sizes = row.new_zeros((batch_size + 1) * bins)
        sizes.index_add_(0, bin_of_row, torch.ones_like(row))
        return Samples(bin_of_row, bins, sizes.view(batch_size + 1, bins).sum(1, keepdim=True)[:-1])

    # An overridden batch_id can change without the octree knowing, and a subclass may share its
    # caches with the octree that it was copied from.
    if getattr(octree.batch_id, "__func__", None) is not _plain_batch_id:
        return build()
    return derived(octree, depth, ("samples", nempty, batch_size), build)
