"""The decoder of the models that generate an octree."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ocnn.models._parts import head, up
from ocnn.modules import OctreeResBlocks
from ocnn.nn import octree_depad
from ocnn.octree import Octree, init_octree


class ShapeDecoder(nn.Module):
    """From features at `full_depth` to split logits at each depth and a signal at the leaves.

    `channels` holds the width of each depth. All features cover all nodes, empty ones included.
    """

    def __init__(self, channel_out: int, depth: int, full_depth: int, channels: list[int]) -> None:
        super().__init__()
        if not 0 <= full_depth <= depth < len(channels):
            raise ValueError(
                f"{type(self).__name__} needs 0 <= full_depth <= depth <= {len(channels) - 1}, "
                f"but got full_depth={full_depth} and depth={depth}."
            )
        self.channel_out = channel_out
        self.depth = depth
        self.full_depth = full_depth
        self.channels = channels
        self.resblk_num = 2

    def _add_decoder(self) -> None:
        # Apart from __init__ because the encoder comes first, in seeds and in optimiser state.
        widths = self.channels
        depths = range(self.full_depth, self.depth + 1)
        self.upsample = nn.ModuleList(up(widths[d - 1], widths[d]) for d in depths[1:])
        self.decoder_blks = nn.ModuleList(self._blocks(d) for d in depths)
        self.predict = nn.ModuleList(head(widths[d], 2) for d in depths)
        self.header = head(widths[self.depth], self.channel_out)

    def _blocks(self, depth: int) -> nn.Module:
        return OctreeResBlocks(self.channels[depth], self.channels[depth], self.resblk_num)

    def decoder(
        self, shape_code: Tensor, octree: Octree, update_octree: bool = False
    ) -> dict[str, Any]:
        """Decodes `shape_code`, (B * 8^full_depth, code_channel), on `octree`.

        With `update_octree`, the predictions split and grow `octree` in place, and the signal
        becomes its leaf features. Returns 'logits', {depth: (nnum[depth], 2)} for empty and
        non-empty; 'signal', (nnum_nempty[depth], channel_out) in [-1, 1]; and 'octree_out'.
        """
        return self._decode(shape_code, octree, update_octree)

    def _decode(
        self,
        data: Tensor,
        octree: Octree,
        update_octree: bool,
        skip: Callable[[int], Tensor] | None = None,
    ) -> dict[str, Any]:
        logits = {}
        for i, depth in enumerate(range(self.full_depth, self.depth + 1)):
            if i > 0:
                data = self.upsample[i - 1](data, octree, depth - 1)
                if skip is not None:
                    data = data + skip(depth)
            data = self.decoder_blks[i](data, octree, depth)
            logits[depth] = self.predict[i](data)
            if update_octree:
                octree.octree_split(logits[depth].argmax(1), depth)
                if depth < self.depth:
                    octree.octree_grow(depth + 1)
        signal = octree_depad(torch.tanh(self.header(data)), octree, self.depth)
        if update_octree:
            octree.features[self.depth] = signal
        return {"logits": logits, "signal": signal, "octree_out": octree}

    def init_octree(self, shape_code: Tensor) -> Octree:
        """An octree with only its full levels, for the samples in `shape_code`."""
        batch_size, rest = divmod(shape_code.shape[0], 8**self.full_depth)
        if rest:
            raise ValueError(
                f"A shape code has {8**self.full_depth} rows per sample at "
                f"full_depth={self.full_depth}, but this one has {shape_code.shape[0]} rows."
            )
        return init_octree(self.depth, self.full_depth, batch_size, shape_code.device)

    def decode_code(self, shape_code: Tensor) -> dict[str, Any]:
        """Generates a new octree from `shape_code`; returns what `decoder` returns."""
        return self.decoder(shape_code, self.init_octree(shape_code), update_octree=True)
