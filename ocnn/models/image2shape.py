"""From a picture to an octree."""

from typing import Any

from torch import Tensor, nn

from ocnn._extras import require
from ocnn.models._decoder import ShapeDecoder
from ocnn.octree import Octree


class Image2Shape(ShapeDecoder):
    """An untrained ResNet-18 makes the shape code for AutoEncoder's decoder. Needs torchvision."""

    def __init__(
        self, channel_out: int, depth: int, full_depth: int = 2, code_channel: int = 32
    ) -> None:
        widths = [512, 512, 256, 256, 128, 128, 64, 64, 32, 32]
        super().__init__(channel_out, depth, full_depth, widths)
        self.code_channel = self.channels[full_depth] = code_channel
        self.resnet18 = require("torchvision.models", "vision").resnet18()
        self.resnet18.fc = nn.Linear(512, code_channel * 8**full_depth)
        self._add_decoder()

    def forward(
        self, image: Tensor, octree: Octree | None = None, update_octree: bool = False
    ) -> dict[str, Any]:
        """Decodes `image`, (B, 3, H, W), on `octree`; returns what `decoder` returns.

        With `update_octree`, or without an octree, it generates a new one.
        """
        shape_code = self.resnet18(image).reshape(-1, self.code_channel)
        if update_octree or octree is None:
            octree, update_octree = self.init_octree(shape_code), True
        return self.decoder(shape_code, octree, update_octree)
