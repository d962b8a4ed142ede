"""The sparse tensor."""

import copy
import enum
import math
import numbers
from collections.abc import Sequence
from typing import Any, Self

from torch import Tensor

from ocnn._geometry import per_axis
from ocnn._ops import dense
from ocnn._runtime import outside_compiled_graphs
from ocnn._support import check_tensors, is_exporting, positive_int
from ocnn._voxels import VoxelSet
from ocnn.spconv._rows import Link, Rows, check_indices

__all__ = ["ConvAlgo", "SparseConvTensor"]


class ConvAlgo(enum.Enum):
    """What spconv code passes as `algo`. It is ignored, since the tuner picks the kernels."""

    Native = 0
    MaskImplicitGemm = 1
    MaskSplitImplicitGemm = 2


class SparseConvTensor:
    """Features at the active voxels of a batch of grids, which have one to four axes.

    Rows may come in any order. Rows with the same indices are one voxel, which holds their mean.
    `indices` may be assigned or edited in place, and the next layer then sees the new values.

    Args:
        features: Of shape (rows, channels).
        indices: Int32 of shape (rows, 1 + axes): the sample, then the cell along each axis.
        spatial_shape: The number of cells along each axis.
        batch_size: The number of samples.
        grid: Kept, and not used.
        voxel_num: Kept, and not used.
        indice_dict: What earlier layers stored under their `indice_key`.
        benchmark: Kept, and not used.
        permanent_thrust_allocator: Ignored.
        enable_timer: Ignored.
        force_algo: Kept, and not used.

    Example:
        >>> indices = torch.tensor([[0, 1, 2], [0, 0, 0]], dtype=torch.int32)
        >>> x = ocnn.spconv.SparseConvTensor(torch.tensor([[5.0], [7.0]]), indices, [2, 3], 1)
        >>> x.dense().tolist()
        [[[[7.0, 0.0, 0.0], [0.0, 0.0, 5.0]]]]
    """

    # Code that copies a tensor field by field reads these too.
    thrust_allocator = _timer = int8_scale = None
    is_quantized = False
    # The keys of the regular layers of one tap so far. They have no entry in `indice_dict`.
    _pointwise_keys: frozenset[Any] = frozenset()

    def __init__(
        self,
        features: Tensor,
        indices: Tensor,
        spatial_shape: Sequence[int],
        batch_size: int,
        grid: Tensor | None = None,
        voxel_num: Tensor | None = None,
        indice_dict: dict[Any, Any] | None = None,
        benchmark: bool = False,
        permanent_thrust_allocator: bool = False,
        enable_timer: bool = False,
        force_algo: ConvAlgo | None = None,
    ) -> None:
        check_tensors(features=features)
        self.spatial_shape = _checked_shape(spatial_shape)
        check_indices(indices, len(self.spatial_shape))
        self._features, self.indices = features, indices
        self.batch_size = positive_int(batch_size, "batch_size")
        self.indice_dict = {} if indice_dict is None else indice_dict
        self.grid, self.voxel_num, self.force_algo = grid, voxel_num, force_algo
        self.benchmark, self.benchmark_record = benchmark, dict[str, Any]()
        self._rows: Rows | None = None

    @classmethod
    def from_dense(cls, x: Tensor) -> Self:
        """The cells of a dense array in which any channel is not zero.

        Args:
            x: Of shape (batch, *spatial_shape, channels).
        """
        is_active = x.ne(0).any(-1)
        return cls(x[is_active], is_active.nonzero().int(), x.shape[1:-1], len(x))

    @property
    def features(self) -> Tensor:
        """Of shape (rows, channels). To change them, call `replace_feature`."""
        return self._features

    @features.setter
    def features(self, value: Tensor) -> None:
        raise ValueError("features cannot be assigned. Write x = x.replace_feature(features).")

    @property
    def spatial_size(self) -> int:
        """The number of cells in one grid."""
        return math.prod(self.spatial_shape)

    def replace_feature(self, feature: Tensor) -> Self:
        """A tensor with the same indices and `indice_dict`, and other features.

        Args:
            feature: Of shape (rows, any channels).
        """
        # Each layer comes here, and `copy.copy` takes ten times as long.
        result = object.__new__(type(self))
        result.__dict__ = {**self.__dict__, "_features": feature}
        return result

    def shadow_copy(self) -> Self:
        """A tensor that shares everything with this one."""
        return copy.copy(self)

    def minus(self) -> Self:
        """The tensor with its features negated."""
        return self.replace_feature(-self.features)

    def select_by_index(self, valid_indices: Tensor) -> Self:
        """Some of the rows, with an empty `indice_dict`.

        Args:
            valid_indices: Their numbers, or a mask.
        """
        result = self.replace_feature(self.features[valid_indices])
        result.indices, result.indice_dict = self.indices[valid_indices], {}
        result._rows, result._pointwise_keys = None, frozenset()
        return result

    def find_indice_pair(self, key: Any) -> Any:
        """What a layer stored under a key, or None.

        It has `indices`, `out_indices`, `spatial_shape`, `out_spatial_shape`, `is_subm`,
        `indice_pairs` and `indice_pair_num`. The pairs are those of `ConvAlgo.Native`.

        Args:
            key: The layer's `indice_key`.
        """
        return self.indice_dict.get(key)

    @outside_compiled_graphs
    def dense(self, channels_first: bool = True) -> Tensor:
        """The whole grids, with zeros at the inactive cells.

        Args:
            channels_first: If True, the shape is (batch, channels, *spatial_shape). Otherwise the
                channels come last.
        """
        rows = self._rows_now()
        return dense(rows.merge(self.features), rows.voxels.cells, rows.extent, channels_first)

    def __add__(self, other: "SparseConvTensor | Tensor") -> Self:
        if isinstance(other, SparseConvTensor):
            other = self._features_of(other)
        return self.replace_feature(self.features + other)

    __radd__ = __add__

    def __repr__(self) -> str:
        return f"SparseConvTensor[shape={self.features.shape}]"

    def _features_of(self, other: "SparseConvTensor") -> Tensor:
        """The features of a tensor that is to be combined with this one row by row."""
        if other.indices is not self.indices and not other.indices.equal(self.indices):
            raise ValueError(
                "The two tensors differ in their indices or in their order, so their rows cannot "
                "be combined. To add them voxel by voxel, use functional.sparse_add."
            )
        return other.features

    # For the shortcuts of graphs, which serve submanifold layers.

    def _unpacked(self, layer: Any) -> tuple[Tensor, VoxelSet] | None:
        """None unless the layer would find all as it was left."""
        rows, shape = self._rows, self.spatial_shape
        if rows is None or rows.duplicates or type(shape) is not list:
            return None
        known = self.indice_dict.get(layer.indice_key) if getattr(layer, "subm", False) else False
        if known is False or not rows.describes(self.indices, (self.batch_size, *shape)):
            return None
        is_usual = known is None or known == (rows, rows, layer._centred_geometry(), False)
        return (self._features, rows.voxels) if is_usual else None

    def _packed(self, layer: Any, features: Tensor) -> Self:
        result, key, rows = self.replace_feature(features), layer.indice_key, self._rows
        if rows is not None and not layer.conv1x1:
            result.indice_dict = links = self.indice_dict.copy()
            if key is not None and key not in links:
                links[key] = Link(rows, rows, layer._centred_geometry())
        return result

    def _extent(self) -> tuple[int, ...]:
        """The batch size and the spatial shape, which the user may have assigned."""
        shape, rows = self.spatial_shape, self._rows
        if type(shape) is list and rows is not None and (self.batch_size, *shape) == rows.extent:
            return rows.extent
        return positive_int(self.batch_size, "batch_size"), *_checked_shape(shape)

    def _rows_now(self, known: Link | None = None) -> Rows:
        """The rows as they are now. A tensor that was made anew finds them again in `known`."""
        if is_exporting():
            raise ValueError("the layers of ocnn.spconv have no exported form; use an octree's")
        extent, features, indices = self._extent(), self.features, self.indices
        check_indices(indices, len(extent) - 1)
        if features.dim() != 2 or features.shape[0] != indices.shape[0]:
            raise ValueError(
                f"features must have a row for each of the {len(indices)} rows of indices, and a "
                f"column for each channel, but have the shape {tuple(features.shape)}."
            )
        if features.device != indices.device:
            raise ValueError(
                f"features are on {features.device} but indices on {indices.device}. "
                "Move one of them with .to(device)."
            )
        for rows in self._rows, known and known.outputs:
            if isinstance(rows, Rows) and rows.describes(indices, extent):
                break
        else:
            rows = Rows.of_indices(indices, extent)
        self._rows = rows
        return rows

    def _following(self, link: Link, key: Any, features: Tensor) -> Self:
        """A layer's result, from its features at the voxels of `link.outputs`."""
        rows = link.outputs
        result = self.replace_feature(rows.spread(features))
        result.indice_dict = self.indice_dict | ({} if key is None else {key: link})
        if not link.is_subm:
            result.indices, result.spatial_shape = rows.indices(), link.out_spatial_shape
            result._rows = rows
        return result


def _checked_shape(shape: Any) -> list[int]:
    if not hasattr(shape, "__len__") or not 1 <= len(shape) <= 4:
        raise ValueError(f"spatial_shape must give the lengths of 1 to 4 axes, not {shape!r}.")
    lengths = shape.tolist() if hasattr(shape, "tolist") else shape
    # A range divided by a voxel size gives floats.
    lengths = [int(n) if isinstance(n, numbers.Real) and n % 1 == 0 else n for n in lengths]  # type: ignore[call-overload]
    return list(per_axis(lengths, "spatial_shape", len(lengths)))
