"""Grouped convolution on an octree."""

import torch
from torch import Tensor, nn

from ocnn._geometry import KernelSize
from ocnn._support import ShapeError, positive_int
from ocnn.nn.octree_conv import OctreeConv
from ocnn.octree import Octree

__all__ = ["OctreeGroupConv"]


class OctreeGroupConv(nn.Module):
    """Grouped convolution: each group of consecutive channels has its own `OctreeConv` in `convs`.

    Args:
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        kernel_size: One size, or the sizes along x, y and z, as for `OctreeConv`.
        stride: 1 keeps the depth, and 2 goes to `depth - 1`.
        nempty: If True, features have a row for each non-empty node only, not for every node.
        use_bias: If True, adds a learnable bias.
        group: The number of groups. It must divide both channel counts.

    Shape:
        - Input: `(data, octree, depth)`, with `data` of shape (rows, in_channels).
        - Output: (rows at the output depth, out_channels).
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: KernelSize = [3],
        stride: int = 1,
        nempty: bool = False,
        use_bias: bool = False,
        group: int = 1,
    ) -> None:
        super().__init__()
        self.group = positive_int(group, "group")
        self.in_channels = positive_int(in_channels, "in_channels")
        self.out_channels = positive_int(out_channels, "out_channels")
        if in_channels % group or out_channels % group:
            raise ShapeError(
                f"group={group} must divide in_channels={in_channels} and "
                f"out_channels={out_channels}."
            )
        c_in = self.in_channels_per_group = self.in_channels // self.group
        c_out = self.out_channels_per_group = self.out_channels // self.group
        self.convs = nn.ModuleList(
            OctreeConv(c_in, c_out, kernel_size, stride, nempty, use_bias=use_bias)
            for _ in range(self.group)
        )

    def forward(self, data: Tensor, octree: Octree, depth: int) -> Tensor:
        """(rows at `depth`, in_channels) -> (rows at the output depth, out_channels)."""
        if not isinstance(data, Tensor):
            raise TypeError(f"data must be a tensor (rows, channels), got {type(data).__name__}.")
        if data.dim() != 2 or data.shape[1] != self.in_channels:
            raise ShapeError(
                f"Expected data of shape (rows, {self.in_channels}), to match in_channels, but got "
                f"{tuple(data.shape)}."
            )
        # One copy makes every slice contiguous, where slicing would copy once for each group.
        slices = data.unflatten(1, (self.group, -1)).transpose(0, 1).contiguous()
        outs = [conv(x, octree, depth) for conv, x in zip(self.convs, slices, strict=True)]
        return torch.cat(outs, dim=1)

    def extra_repr(self) -> str:
        return (
            f"in_channels={self.in_channels}, out_channels={self.out_channels}, group={self.group}"
        )
