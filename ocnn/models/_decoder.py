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
    """The base class of the models that generate an octree, one level at a time.

    At each depth from `full_depth` on, it predicts which nodes are non-empty, and at the last
    depth it also predicts a signal for each leaf. Features have a row for every node, empty or
    not. A subclass creates its encoder and then calls `_add_decoder`.

    Args:
        channel_out: The number of channels of the signal.
        depth: The depth of the generated octree.
        full_depth: The depth at which decoding starts.
        channels: The number of feature channels at each depth, indexed by depth.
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
        """Creates the decoder's layers.

        This is not done in `__init__`, because the encoder's layers must be created first. Their
        order decides which initial weights a seed gives, and the order of an optimiser's state.
        """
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
        """Decodes a shape code into the structure of an octree and a signal at its leaves.

        Args:
            shape_code: The code, of shape (batch_size * 8^full_depth, code_channel).
            octree: The octree to decode on: the ground truth for training, or the result of
                `init_octree` for generating.
            update_octree: If True, `octree` is split and grown in place as predicted, and the
                signal is stored as its leaf features.

        Returns:
            A dict with three entries. 'logits' maps each depth from `full_depth` to `depth` to a
                tensor of shape (nodes, 2), which scores each node as empty and as non-empty.
                'signal' has the shape (non-empty leaves, channel_out) and values in [-1, 1].
                'octree_out' is `octree`.
        """
        return self._decode(shape_code, octree, update_octree)

    def _decode(
        self,
        data: Tensor,
        octree: Octree,
        update_octree: bool,
        skip: Callable[[int], Tensor] | None = None,
    ) -> dict[str, Any]:
        """Implements `decoder`. If given, `skip(depth)` is added after upsampling to that depth."""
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
        """Creates the octree that generation starts from.

        Args:
            shape_code: The code to be decoded, which gives the batch size and the device.

        Returns:
            An octree that has every node down to `full_depth`, and none deeper.
        """
        batch_size, rest = divmod(shape_code.shape[0], 8**self.full_depth)
        if rest:
            raise ValueError(
                f"A shape code has {8**self.full_depth} rows per sample at "
                f"full_depth={self.full_depth}, but this one has {shape_code.shape[0]} rows."
            )
        return init_octree(self.depth, self.full_depth, batch_size, shape_code.device)

    def decode_code(self, shape_code: Tensor) -> dict[str, Any]:
        """Generates a new octree from a shape code.

        Args:
            shape_code: The code, of shape (batch_size * 8^full_depth, code_channel).

        Returns:
            The dict that `decoder` returns, with the new octree under 'octree_out'.
        """
        return self.decoder(shape_code, self.init_octree(shape_code), update_octree=True)
