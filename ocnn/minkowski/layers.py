"""Layers that have no kernel.

Some apply PyTorch's layers to the features of a sparse tensor or a field. The others join, prune,
sample and convert tensors.
"""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ocnn._fusion import fusable
from ocnn._ops import gather_rows
from ocnn._runtime import outside_compiled_graphs, private
from ocnn.minkowski._features import Features, check_input
from ocnn.minkowski.tensor import SparseTensor, TensorField


class _OnFeatures(nn.Module):
    _kind: ClassVar[type[nn.Module]]
    _child: ClassVar[str] = "module"  # Checkpoints hold the parameters under this name.

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__()
        self.add_module(self._child, self._kind(*args, **options))

    def forward(self, input: Features) -> Features:
        check_input(input, self)
        return input._with(getattr(self, self._child)(input._F))


class MinkowskiLinear(_OnFeatures):
    """Holds PyTorch's layer as `linear`. For the arguments, see `torch.nn.Linear`."""

    _kind, _child = nn.Linear, "linear"


@fusable
class MinkowskiBatchNorm(_OnFeatures):
    """Holds PyTorch's layer as `bn`. For the arguments, see `torch.nn.BatchNorm1d`."""

    _kind, _child = nn.BatchNorm1d, "bn"


class MinkowskiSyncBatchNorm(MinkowskiBatchNorm):
    """Holds PyTorch's layer as `bn`. For the arguments, see `torch.nn.SyncBatchNorm`."""

    _kind: ClassVar[type[Any]] = nn.SyncBatchNorm

    @classmethod
    def convert_sync_batchnorm(cls, module: nn.Module, process_group: Any = None) -> nn.Module:
        """Replaces each `MinkowskiBatchNorm` of a model, keeping its parameters and buffers."""
        if isinstance(module, MinkowskiBatchNorm):
            converted = cls(1).train(module.training)
            converted.bn = nn.SyncBatchNorm.convert_sync_batchnorm(module.bn, process_group)
            return converted
        for name, child in private.children_of(module).items():
            if child is not None:
                module.add_module(name, cls.convert_sync_batchnorm(child, process_group))
        return module


def _layer(kind: type[nn.Module]) -> Any:
    text = f"Holds PyTorch's layer as `module`. For the arguments, see `torch.nn.{kind.__name__}`."
    members = {"_kind": kind, "__doc__": text, "__module__": __name__}
    return type(f"Minkowski{kind.__name__}", (_OnFeatures,), members)


MinkowskiReLU = fusable(_layer(nn.ReLU))
MinkowskiCELU = _layer(nn.CELU)
MinkowskiDropout = _layer(nn.Dropout)
MinkowskiELU = _layer(nn.ELU)
MinkowskiGELU = _layer(nn.GELU)
MinkowskiHardswish = _layer(nn.Hardswish)
MinkowskiLeakyReLU = _layer(nn.LeakyReLU)
MinkowskiLogSoftmax = _layer(nn.LogSoftmax)
MinkowskiPReLU = _layer(nn.PReLU)
MinkowskiReLU6 = _layer(nn.ReLU6)
MinkowskiSELU = _layer(nn.SELU)
MinkowskiSigmoid = _layer(nn.Sigmoid)
MinkowskiSiLU = _layer(nn.SiLU)
MinkowskiSoftmax = _layer(nn.Softmax)
MinkowskiSoftplus = _layer(nn.Softplus)
MinkowskiTanh = _layer(nn.Tanh)


def cat(*sparse_tensors: Any) -> Any:
    """Joins the channels of sparse tensors, or of fields, that have the same key."""
    first, *others = sparse_tensors
    if isinstance(first, list | tuple) and not others:
        return cat(*first)
    if not isinstance(first, Features):
        raise TypeError(f"cat takes sparse tensors, not {type(first).__name__}. Use torch.cat.")
    return first._with(torch.cat([first._beside(x, "cat") for x in sparse_tensors], 1))


class MinkowskiNetwork(nn.Module):
    """A base class for models, which keeps the number of axes."""

    def __init__(self, D: int) -> None:
        super().__init__()
        self.D = D


class MinkowskiPruning(nn.Module):
    """Keeps the rows of a boolean mask, in their order and under a new key."""

    @outside_compiled_graphs
    def forward(self, input: SparseTensor, mask: Tensor) -> SparseTensor:
        check_input(input, self, SparseTensor)
        mask = torch.as_tensor(mask, device=input.device)
        # The mask of a lone row is often squeezed to a scalar.
        if mask.dtype != torch.bool or mask.numel() != len(input) or mask.squeeze().dim() > 1:
            raise ValueError(
                f"mask must have a boolean for each of the {len(input)} rows, but is {mask.dtype} "
                f"of the shape {tuple(mask.shape)}."
            )
        rows = mask.flatten().nonzero()[:, 0]
        key = input._manager._add(input._voxels.subset(rows))
        return input._with(input._F.index_select(0, rows), key)


class MinkowskiUnion(nn.Module):
    """The sum of tensors whose voxels may differ."""

    def forward(self, *inputs: SparseTensor) -> SparseTensor:
        for x in inputs:
            check_input(x, self, SparseTensor)
        if len(widths := {x.shape[1] for x in inputs}) != 1:
            raise ValueError(f"A union needs one number of channels, not {sorted(widths)}.")
        key, rows = inputs[0]._union(inputs)
        first, *others = map(gather_rows, (x._F for x in inputs), rows)
        return inputs[0]._with(sum(others, first), key)


class MinkowskiInterpolation(nn.Module):
    """`SparseTensor.features_at_coordinates` as a layer."""

    def forward(self, input: SparseTensor, tfield: Tensor) -> Tensor:
        return input.features_at_coordinates(tfield)


class MinkowskiToSparseTensor(nn.Module):
    """`TensorField.sparse` as a layer."""

    def forward(self, input: TensorField) -> SparseTensor:
        check_input(input, self, TensorField)
        return input.sparse()


class MinkowskiToFeature(nn.Module):
    """Gives the features as a plain tensor."""

    def forward(self, x: Features) -> Tensor:
        return x.F
