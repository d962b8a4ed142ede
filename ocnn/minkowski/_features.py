"""What a sparse tensor and a field have in common: features, samples and arithmetic."""

import functools
import operator
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from ocnn.minkowski.manager import CoordinateManager

Operation = Callable[[Tensor, Tensor], Tensor]


class Features:
    _F: Tensor
    _manager: CoordinateManager
    _key: Any  # Equal keys of one manager stand for the same rows.
    _C: Tensor | None = None

    def _set_features(self, features: Tensor, rows: int, device: torch.device) -> None:
        if features.dim() != 2 or len(features) != rows:
            raise ValueError(
                f"features must have a row for each of the {rows} coordinates, and a column for "
                f"each channel, but have the shape {tuple(features.shape)}."
            )
        if features.device != device:
            raise ValueError(
                f"The features are on {features.device} but the coordinates of their key on "
                f"{device}. Move them with .to(device)."
            )
        self._F = features

    def _with(self, features: Tensor, key: Any = None) -> Self:
        """A layer's result: other features, on these rows or on those of another key."""
        result = object.__new__(type(self))
        vars(result).update(vars(self), _F=features, _C=None, _key=key or self._key)
        return result

    def _coordinates(self) -> Tensor:
        raise NotImplementedError

    @property
    def F(self) -> Tensor:
        """The features, of shape (rows, channels)."""
        return self._F

    @property
    def C(self) -> Tensor:
        """The coordinates (rows, 1 + D), with the sample first. No layer sees an edit of them."""
        if self._C is None:
            self._C = self._coordinates()
        return self._C

    features, coordinates = F, C
    coordinate_manager = property(operator.attrgetter("_manager"), doc="It holds the coordinates.")
    D = dimension = property(operator.attrgetter("_manager.D"), doc="The number of axes.")
    shape = property(operator.attrgetter("_F.shape"), doc="That of the features.")
    size = property(operator.attrgetter("_F.size"), doc="The method of the features.")
    dtype = property(operator.attrgetter("_F.dtype"), doc="That of the features.")
    device = property(operator.attrgetter("_F.device"), doc="That of the features.")
    requires_grad = property(operator.attrgetter("_F.requires_grad"), doc="As the features do.")

    def __len__(self) -> int:
        return self._F.shape[0]

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={tuple(self.shape)}, key={self._key})"

    def detach(self) -> Self:
        """Detaches the features of this very tensor, and returns it."""
        self._F = self._F.detach()
        return self

    def float(self) -> Self:
        """Casts the features of this very tensor, and returns it."""
        self._F = self._F.float()
        return self

    def double(self) -> Self:
        """Casts the features of this very tensor, and returns it."""
        self._F = self._F.double()
        return self

    @property
    def decomposition_permutations(self) -> list[Tensor]:
        """The rows of each sample, in their order. A sample without rows has an empty entry."""
        return self._by_sample(torch.arange(len(self), device=self.device))

    _batchwise_row_indices = decomposition_permutations

    @property
    def decomposed_features(self) -> list[Tensor]:
        """The features of each sample."""
        return self._by_sample(self._F)

    @property
    def decomposed_coordinates(self) -> list[Tensor]:
        """The coordinates of each sample, without the sample's column."""
        return self._by_sample(self.C[:, 1:])

    @property
    def decomposed_coordinates_and_features(self) -> tuple[list[Tensor], list[Tensor]]:
        """Both lists."""
        return self.decomposed_coordinates, self.decomposed_features

    def features_at(self, batch_index: int) -> Tensor:
        """One entry of `decomposed_features`."""
        return self._F[self.decomposition_permutations[batch_index]]

    def coordinates_at(self, batch_index: int) -> Tensor:
        """One entry of `decomposed_coordinates`."""
        return self.C[self.decomposition_permutations[batch_index], 1:]

    def _by_sample(self, values: Tensor) -> list[Tensor]:
        samples, order = self._coordinates()[:, 0].int().sort(stable=True)
        count = max(self._manager._sorted_samples(), default=-1) + 1
        sizes = samples.bincount(minlength=count).tolist()
        # Copies, since the views of a split may not be edited in place.
        return list(torch.ops.aten.split_with_sizes_copy(values.index_select(0, order), sizes))

    def _beside(self, other: Any, operation: str, same_rows: bool = True) -> Tensor:
        """The features of what is to be combined with this."""
        if isinstance(other, Tensor):
            return other
        if not isinstance(other, Features):
            raise TypeError(
                f"{operation} takes sparse tensors or torch tensors, not {type(other).__name__}."
            )
        if other._manager is not self._manager:
            raise ValueError(
                f"{operation} needs tensors of one coordinate manager. Make the second with "
                "coordinate_manager=first.coordinate_manager."
            )
        if same_rows and other._key != self._key:
            raise ValueError(
                f"{operation} needs the same rows, but the keys are {self._key} and {other._key}. "
                "Compute one at the rows of the other, with layer(x, other)."
            )
        return other._F

    def _combine(self, operation: Operation, other: Any) -> Self:
        return self._with(operation(self._F, self._beside(other, "Arithmetic")))

    def _update(self, operation: Operation, other: Any) -> Self:
        operation(self._F, self._beside(other, "Arithmetic in place"))
        return self

    def __add__(self, other: Any) -> Self:
        return self._combine(torch.add, other)

    def __sub__(self, other: Any) -> Self:
        return self._combine(torch.sub, other)

    def __mul__(self, other: Any) -> Self:
        return self._combine(torch.mul, other)

    def __truediv__(self, other: Any) -> Self:
        return self._combine(torch.div, other)

    __iadd__ = functools.partialmethod(_update, Tensor.add_)
    __isub__ = functools.partialmethod(_update, Tensor.sub_)
    __imul__ = functools.partialmethod(_update, Tensor.mul_)
    __itruediv__ = functools.partialmethod(_update, Tensor.div_)


def check_input(x: Any, layer: object, kind: type[Features] = Features) -> None:
    if not isinstance(x, kind):
        wanted = "SparseTensor or a TensorField" if kind is Features else kind.__name__
        raise TypeError(f"{type(layer).__name__} takes a {wanted}, not {type(x).__name__}.")
