"""An octree autoencoder."""

from typing import Any

import torch
from torch import Tensor, nn

from ocnn.models._decoder import ShapeDecoder
from ocnn.models._parts import down
from ocnn.modules import OctreeConvBnRelu
from ocnn.octree import Octree


class AutoEncoder(ShapeDecoder):
    """Encodes an octree as features at `full_depth`, and decodes its structure and leaf signal.

    `feature` names the input, as in `Octree.get_input_feature`, and has `channel_in` channels.
    """

    def __init__(
        self,
        channel_in: int,
        channel_out: int,
        depth: int,
        full_depth: int = 2,
        feature: str = "ND",
    ) -> None:
        widths = [512, 512, 256, 256, 128, 128, 32, 32, 16, 16]
        super().__init__(channel_out, depth, full_depth, widths)
        self.channel_in = channel_in
        self.feature = feature
        self.code_channel = widths[full_depth]
        depths = range(depth, full_depth - 1, -1)
        self.conv1 = OctreeConvBnRelu(channel_in, widths[depth])
        self.encoder_blks = nn.ModuleList(self._blocks(d) for d in depths)
        self.downsample = nn.ModuleList(down(widths[d], widths[d - 1]) for d in depths[:-1])
        self.proj = nn.Linear(self.code_channel, self.code_channel)
        self._add_decoder()

    def _encode(self, octree: Octree) -> dict[int, Tensor]:
        if octree.depth != self.depth:
            raise ValueError(
                f"This {type(self).__name__} was made for depth {self.depth}, but the octree has "
                f"depth {octree.depth}. Build the octree with the model's depth."
            )
        data = self.conv1(octree.get_input_feature(self.feature, False), octree, self.depth)
        features = {}
        for i, depth in enumerate(range(self.depth, self.full_depth - 1, -1)):
            if i > 0:
                data = self.downsample[i - 1](data, octree, depth + 1)
            features[depth] = data = self.encoder_blks[i](data, octree, depth)
        return features

    def encoder(self, octree: Octree) -> Tensor:
        """The shape code, (B * 8^full_depth, code_channel), in [-1, 1]."""
        return torch.tanh(self.proj(self._encode(octree)[self.full_depth]))

    def forward(self, octree: Octree, update_octree: bool) -> dict[str, Any]:
        """Decodes on `octree` itself, to train, or with `update_octree` generates a new one."""
        shape_code = self.encoder(octree)
        if update_octree:
            if shape_code.shape[0] != octree.batch_size * 8**self.full_depth:
                raise ValueError(
                    f"To generate, {type(self).__name__} needs every cell at depth "
                    f"{self.full_depth}, but the octree has full_depth={octree.full_depth}. "
                    "Build the octree with the model's full_depth."
                )
            octree = self.init_octree(shape_code)
        return self.decoder(shape_code, octree, update_octree)
