"""Checks and error messages that several packages share."""

import difflib
import importlib
import operator
from collections.abc import Iterable
from types import ModuleType
from typing import SupportsIndex

from torch import Tensor


class ShapeError(ValueError, AssertionError):
    """A tensor has the wrong shape. Programs written for ocnn 2.x catch AssertionError."""


def require(module: str, extra: str) -> ModuleType:
    """Imports `module`, or says how to install the extra that brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        # The `ocnn` on PyPI is another project, so the command must name a path.
        raise ModuleNotFoundError(
            f"This needs the package {error.name!r}, which is not installed. "
            f'In a clone of ocnn, run: pip install ".[{extra}]"',
            name=error.name,
        ) from error


def suggest(word: object, choices: Iterable[str]) -> str:
    """A sentence that names the choice nearest to `word`, or else all of them."""
    choices = list(choices)
    nearest = difflib.get_close_matches(str(word).lower(), choices, n=1)
    if nearest:
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {', '.join(map(repr, choices))}."


def positive_int(value: SupportsIndex, name: str) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}.") from None
    if number < 1:
        raise ValueError(f"{name} must be at least 1, not {number}.")
    return number


def check_tensors(**arguments: object) -> None:
    for name, value in arguments.items():
        if not isinstance(value, Tensor):
            raise TypeError(
                f"{name} must be a tensor, not {type(value).__name__}. Use torch.as_tensor."
            )


def check_floating(data: Tensor, operation: str) -> None:
    if not data.is_floating_point():
        raise TypeError(
            f"{operation} needs floating-point features, but their dtype is {data.dtype}. "
            "Convert them with .float()."
        )
