"""An octree autoencoder."""

from typing import Any

import torch
from torch import Tensor, nn

from ocnn.models._decoder import ShapeDecoder
from ocnn.models._parts import down
from ocnn.modules import OctreeConvBnRelu
from ocnn.octree import Octree


class AutoEncoder(ShapeDecoder):
    """Encodes a shape as a code, and decodes the code into an octree with a signal at its leaves.

    The code has `code_channel` features for each cell at `full_depth`, which is 256 at the default
    `full_depth`. The decoder predicts at each depth which nodes are non-empty, so it can generate
    an octree from the code alone.

    Args:
        channel_in: The number of channels that `feature` gives.
        channel_out: The number of channels of the signal that is predicted for each leaf.
        depth: The depth of the input and output octrees, at most 9.
        full_depth: The depth of the code. To generate, the input octree must have every node of
            this depth.
        feature: The input features, as letters for `Octree.get_input_feature`.

    Example:
        >>> octree = ocnn.octree.Octree.from_points(torch.rand(100, 3), depth=4)
        >>> model = ocnn.models.AutoEncoder(3, 3, depth=4, feature="L")
        >>> logits = model(octree, update_octree=False)["logits"]
        >>> loss = sum(
        ...     torch.nn.functional.cross_entropy(logits[d], octree.nempty_mask(d).long())
        ...     for d in logits
        ... )
        >>> shape_code = model.encoder(octree)
        >>> shape_code.shape
        torch.Size([64, 256])
        >>> generated = model.decode_code(shape_code)["octree_out"]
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
        """The encoder's features at each depth, keyed by depth."""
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
        """Computes the shape code of each sample.

        Args:
            octree: The input, which must have the model's depth.

        Returns:
            The code, of shape (batch_size * 8^full_depth, code_channel), with values in [-1, 1].
        """
        return torch.tanh(self.proj(self._encode(octree)[self.full_depth]))

    def forward(self, octree: Octree, update_octree: bool) -> dict[str, Any]:
        """Encodes an octree and decodes it again.

        Args:
            octree: The input, which must have the model's depth. It is not changed.
            update_octree: If False, the decoder follows the nodes of `octree`, as training needs.
                If True, it generates a new octree from its own predictions.

        Returns:
            The dict that `decoder` returns, with 'logits', 'signal' and 'octree_out'.
        """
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
