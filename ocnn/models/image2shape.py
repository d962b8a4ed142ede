"""Shape reconstruction from a single image."""

from typing import Any

from torch import Tensor, nn

from ocnn._support import require
from ocnn.models._decoder import ShapeDecoder
from ocnn.octree import Octree


class Image2Shape(ShapeDecoder):
    """Predicts the octree of a shape from an image of it.

    A ResNet-18 with random initial weights turns the image into a shape code, and a decoder like
    that of `AutoEncoder` turns the code into an octree. It needs torchvision, which the `vision`
    extra installs.

    Args:
        channel_out: The number of channels of the signal that is predicted for each leaf.
        depth: The depth of the output octree, at most 9.
        full_depth: The depth at which decoding starts.
        code_channel: The number of channels that the code has for each cell at `full_depth`.
    """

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
        """Encodes a batch of images, and decodes a shape from each.

        Args:
            image: The images, of shape (batch_size, 3, height, width).
            octree: The ground truth, whose nodes the decoder follows in training. If None, a new
                octree is generated.
            update_octree: If True, a new octree is generated even if `octree` is given.

        Returns:
            The dict that `decoder` returns, with 'logits', 'signal' and 'octree_out'.
        """
        shape_code = self.resnet18(image).reshape(-1, self.code_channel)
        if update_octree or octree is None:
            octree, update_octree = self.init_octree(shape_code), True
        return self.decoder(shape_code, octree, update_octree)
