"""The functions of `torch.nn.functional` that keep the rows, on a sparse tensor or a field."""

from collections.abc import Callable
from typing import Any

from torch import nn

from ocnn.minkowski._features import Features

_NAMES = (
    *("celu", "dropout", "elu", "gelu", "hardswish", "hardtanh", "leaky_relu", "linear"),
    *("log_softmax", "normalize", "prelu", "relu", "relu6", "selu", "sigmoid", "silu", "softmax"),
    *("softplus", "tanh"),
)


def _on_features(function: Callable[..., Any]) -> Callable[..., Features]:
    return lambda input, *args, **options: input._with(function(input.F, *args, **options))


globals().update({name: _on_features(getattr(nn.functional, name)) for name in _NAMES})
