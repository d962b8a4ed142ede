"""PyTorch's layers, applied to the features of a sparse tensor or a field."""

from typing import Any, ClassVar

from torch import nn

from ocnn._fusion import fusable
from ocnn.minkowski._features import Features, check_input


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
        for name, child in module._modules.items():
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
