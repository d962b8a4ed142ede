"""Layers that branch a network, and join its branches again."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import nn

from ocnn._runtime import private
from ocnn.spconv.core import SparseConvTensor
from ocnn.spconv.modules import SparseModule

__all__ = ["AddTable", "ConcatTable", "JoinTable"]


class ConcatTable(SparseModule):
    """Gives the same input to each of its layers.

    Args:
        name: Kept, and not used.

    Shape:
        - Input: What the layers take.
        - Output: A list of their results.
    """

    def add(self, module: nn.Module) -> Self:
        """Appends a branch.

        Args:
            module: The branch.
        """
        self.add_module(str(len(private.children_of(self))), module)
        return self

    def forward(self, input: Any) -> list[Any]:
        return [layer(input) for layer in private.children_of(self).values() if layer is not None]


class JoinTable(SparseModule):
    """Concatenates channels.

    Args:
        name: Kept, and not used.

    Shape:
        - Input: A list of `SparseConvTensor` with the same indices.
        - Output: One, with the channels of all.
    """

    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        first = input[0]
        return first.replace_feature(torch.cat([first._features_of(x) for x in input], 1))


class AddTable(SparseModule):
    """Adds features.

    Args:
        name: Kept, and not used.

    Shape:
        - Input: A list of `SparseConvTensor` with the same indices and channels.
        - Output: Their sum.
    """

    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        return sum(input[1:], input[0])
