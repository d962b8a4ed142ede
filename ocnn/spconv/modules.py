"""The base class of sparse layers, their container, and layers that act on each row."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, Self

from torch import Tensor, nn

from ocnn._runtime import private
from ocnn.spconv.core import SparseConvTensor

__all__ = [
    "Identity",
    "RemoveGrid",
    "SparseBatchNorm",
    "SparseIdentity",
    "SparseModule",
    "SparseReLU",
    "SparseSequential",
    "SparseSyncBatchNorm",
    "ToDense",
    "assign_name_for_sparse_modules",
    "is_sparse_conv",
    "is_spconv_module",
]


class SparseModule(nn.Module):
    """The base class of modules to which `SparseSequential` passes the whole sparse tensor.

    Args:
        name: Kept, and not used.
    """

    _is_convolution, _sparse_unique_name = False, ""

    def __init__(self, name: str | None = None) -> None:
        super().__init__()
        self.name = name

    def _run_before(self, input: Any, following: Sequence[nn.Module]) -> tuple[Any, int]:
        """The result of this layer and of some that follow it, and how many of those it ran."""
        return self(input), 0


class SparseSequential(SparseModule):
    """Runs layers in turn. One that is no `SparseModule` gets only the features.

    On the Triton kernels, a convolution runs as one op with an `nn.BatchNorm1d` that follows it,
    and with an `nn.ReLU` after that.

    Args:
        *args: The layers, or one `OrderedDict` of them.
        **kwargs: More layers, by name.

    Shape:
        - Input: What the first layer takes, usually a `SparseConvTensor`.
        - Output: What the last layer gives.
    """

    def __init__(self, *args: Any, **kwargs: nn.Module) -> None:
        super().__init__()
        is_named = len(args) == 1 and isinstance(args[0], OrderedDict)
        for name, layer in (*(args[0].items() if is_named else enumerate(args)), *kwargs.items()):
            self.add(layer, str(name))

    def add(self, module: nn.Module, name: str | None = None) -> Self:
        """Appends a layer.

        Args:
            module: The layer.
            name: By default, its position.
        """
        name = str(len(self)) if name is None else name
        if name in private.children_of(self):
            raise KeyError(f"There is already a layer named {name!r}. Give another name.")
        self.add_module(name, module)
        return self

    def __len__(self) -> int:
        return len(private.children_of(self))

    def __getitem__(self, index: int) -> Any:
        return list(private.children_of(self).values())[index]

    def forward(self, input: Any) -> Any:
        layers: list[Any] = list(private.children_of(self).values())
        while layers:
            layer = layers.pop(0)
            if isinstance(layer, SparseModule):
                input, absorbed = layer._run_before(input, layers)
                del layers[:absorbed]
            elif isinstance(input, SparseConvTensor) and not is_spconv_module(layer):
                input = input.replace_feature(layer(input.features))
            else:
                input = layer(input)
        return input


class _OnFeatures(nn.Module):
    def forward(self, input: Any) -> Any:
        """Applies PyTorch's layer to the features.

        Args:
            input: A sparse tensor, or only its features.
        """
        if isinstance(input, SparseConvTensor):
            return input.replace_feature(super().forward(input.features))
        return super().forward(input)


class SparseBatchNorm(_OnFeatures, nn.BatchNorm1d):
    """`nn.BatchNorm1d`, which also takes a `SparseConvTensor`."""


class SparseSyncBatchNorm(_OnFeatures, nn.SyncBatchNorm):
    """`nn.SyncBatchNorm`, which also takes a `SparseConvTensor`."""


class SparseReLU(_OnFeatures, nn.ReLU):
    """`nn.ReLU`, which also takes a `SparseConvTensor`."""


Identity = SparseIdentity = nn.Identity


class ToDense(SparseModule):
    """`SparseConvTensor.dense` as a layer.

    Args:
        name: Kept, and not used.

    Shape:
        - Input: A `SparseConvTensor`.
        - Output: (batch, channels, *spatial_shape).
    """

    def forward(self, x: SparseConvTensor) -> Tensor:
        return x.dense()


class RemoveGrid(SparseModule):
    """Sets a tensor's `grid` to None.

    Args:
        name: Kept, and not used.

    Shape:
        - Input: A `SparseConvTensor`.
        - Output: The same one.
    """

    def forward(self, x: SparseConvTensor) -> SparseConvTensor:
        x.grid = None
        return x


def is_spconv_module(module: nn.Module) -> bool:
    """Whether a layer takes the whole sparse tensor, and not only its features.

    Args:
        module: The layer.
    """
    return isinstance(module, SparseModule | _OnFeatures)


def is_sparse_conv(module: nn.Module) -> bool:
    """Whether a layer is a sparse convolution.

    Args:
        module: The layer.
    """
    return isinstance(module, SparseModule) and module._is_convolution


def assign_name_for_sparse_modules(module: nn.Module) -> None:
    """Gives each `SparseModule` its path in a model, as `_sparse_unique_name`.

    Args:
        module: The model.
    """
    for name, layer in module.named_modules():
        if isinstance(layer, SparseModule):
            layer._sparse_unique_name = name
