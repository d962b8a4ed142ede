"""Stochastic depth: drops a residual branch for whole samples, or for single rows."""

from typing import Any

import torch
from torch import Tensor, nn

from ocnn._support import check_floating, check_tensors, sum_dtype
from ocnn.nn._rows import check_one_id_per_row
from ocnn.octree import Octree

__all__ = ["DropPath", "OctreeDropPath"]


class _Drop(nn.Module):
    def __init__(self, drop_prob: float, scale_by_keep: bool) -> None:
        super().__init__()
        if not 0 <= drop_prob <= 1:
            raise ValueError(f"drop_prob is a probability and must lie in [0, 1], not {drop_prob}.")
        self.drop_prob = drop_prob
        self.scale_by_keep = scale_by_keep

    def _draw(self, count: int, data: Tensor) -> Tensor:
        """`count` factors, shaped to broadcast over the rows of `data`."""
        check_floating(data, "Drop path")
        keep = 1 - self.drop_prob
        shape = (count,) + (1,) * (data.dim() - 1)
        factors = torch.empty(shape, dtype=sum_dtype(data.dtype), device=data.device)
        factors.bernoulli_(keep)
        if self.scale_by_keep and keep > 0:
            factors /= keep
        return factors.to(data.dtype)

    def extra_repr(self) -> str:
        return f"drop_prob={self.drop_prob}, scale_by_keep={self.scale_by_keep}"


class OctreeDropPath(_Drop):
    """Stochastic depth: during training, zeroes all the rows of randomly chosen samples.

    Args:
        drop_prob: The probability that a sample is zeroed.
        nempty: If True, features have a row for each non-empty node only, not for every node.
        scale_by_keep: If True, divides the other samples by `1 - drop_prob`, which preserves the
            expected value.
    """

    def __init__(
        self, drop_prob: float = 0.0, nempty: bool = False, scale_by_keep: bool = True
    ) -> None:
        super().__init__(drop_prob, scale_by_keep)
        self.nempty = nempty

    def forward(
        self, data: Tensor, octree: Octree, depth: int, batch_id: Tensor | None = None
    ) -> Tensor:
        """Drops samples in training mode, and returns `data` unchanged in evaluation mode.

        Args:
            data: Features of shape (rows, C).
            octree: The octree that the features belong to.
            depth: The depth of the input features.
            batch_id: The sample index of each row, of shape (rows,). By default, the octree's.

        Returns:
            Features of shape (rows, C).
        """
        if not self.training or self.drop_prob == 0:
            return data
        if batch_id is None:
            batch_id = octree.batch_id(depth, self.nempty)
        check_tensors(batch_id=batch_id)
        check_one_id_per_row(data, batch_id, depth, self.nempty)
        factors = self._draw(int(octree.batch_size), data)
        factors = torch.cat([factors, factors[:1]])  # Rows of padding belong to one more sample.
        return data * factors.index_select(0, batch_id.flatten().long())

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, nempty={self.nempty}"


class DropPath(_Drop):
    """Stochastic depth for single rows: during training, zeroes randomly chosen rows.

    Args:
        drop_prob: The probability that a row is zeroed.
        scale_by_keep: If True, divides the other rows by `1 - drop_prob`.
        **kwargs: Ignored.

    Shape:
        - Input: (rows, ...). Keyword arguments of the call are ignored.
        - Output: The same shape.
    """

    def __init__(self, drop_prob: float = 0.0, scale_by_keep: bool = True, **kwargs: Any) -> None:
        super().__init__(drop_prob, scale_by_keep)

    def forward(self, data: Tensor, **kwargs: Any) -> Tensor:
        if not self.training or self.drop_prob == 0:
            return data
        check_tensors(data=data)
        return data * self._draw(data.shape[0], data)
