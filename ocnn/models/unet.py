"""Segmentation by a residual U-Net."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ocnn.models._parts import check_depth, down, head, interp_before_head, point_scores, up
from ocnn.modules import OctreeConvBnRelu, OctreeResBlock2, OctreeResBlocks
from ocnn.octree import Octree


class UNet(nn.Module):
    """A residual U-Net for semantic segmentation.

    The encoder starts with a convolution to 32 channels, and has four stages with 32, 64, 128 and
    256 channels. Each is a convolution of stride 2 followed by residual blocks. The decoder's four
    stages have 256, 128, 96 and 96 channels. Each is a transposed convolution, a concatenation
    with the encoder's features of that depth, and residual blocks. For other channel counts or
    another number of stages, override `config_network`.

    Args:
        in_channels: The number of input features of each node.
        out_channels: The number of classes.
        interp: How the features of the nodes are read at the query points: 'linear' or
            'nearest'.
        nempty: If True, features have a row for each non-empty node only. If False, they have a
            row for every node.
        **kwargs: Ignored, so that a whole configuration can be passed.

    Example:
        >>> octree = ocnn.octree.Octree.from_points(torch.rand(100, 3), depth=5)
        >>> data = octree.get_input_feature("L", nempty=True)
        >>> model = ocnn.models.UNet(3, 10, nempty=True)
        >>> model(data, octree, octree.depth, octree.query_points).shape
        torch.Size([100, 10])
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        interp: str = "linear",
        nempty: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.nempty = nempty
        self.config_network()
        self.encoder_stages = len(self.encoder_blocks)
        self.decoder_stages = len(self.decoder_blocks)
        self._check_config()
        enc, dec = self.encoder_channel, self.decoder_channel

        def blocks(a: int, b: int, count: int) -> nn.Module:
            return OctreeResBlocks(a, b, count, self.bottleneck, nempty, self.resblk)

        self.conv1 = OctreeConvBnRelu(in_channels, enc[0], nempty=nempty)
        self.downsample = nn.ModuleList(
            down(enc[i], enc[i + 1], nempty) for i in range(self.encoder_stages)
        )
        self.encoder = nn.ModuleList(
            blocks(enc[i + 1], enc[i + 1], count) for i, count in enumerate(self.encoder_blocks)
        )
        self.upsample = nn.ModuleList(
            up(dec[i], dec[i + 1], nempty) for i in range(self.decoder_stages)
        )
        self.decoder = nn.ModuleList(
            blocks(dec[i + 1] + enc[-i - 2], dec[i + 1], count)
            for i, count in enumerate(self.decoder_blocks)
        )
        self.octree_interp = interp_before_head(interp, nempty)
        self.header = head(dec[-1], out_channels, self.head_channel)

    def config_network(self) -> None:
        """Sets the attributes that define the architecture. The constructor calls it.

        An override should call this method first, and may then change any of these:

        - `encoder_channel`: the channels after the first convolution, and after each stage.
        - `decoder_channel`: the channels that enter the decoder, and those after each stage.
          The first must equal the channels of the encoder's last stage.
        - `encoder_blocks`, `decoder_blocks`: the number of residual blocks in each stage. The
          decoder may have fewer stages than the encoder, and then ends at a coarser depth.
        - `resblk`, `bottleneck`: the class of the residual blocks, and its `bottleneck` argument.
        - `head_channel`: the hidden channels of the final classifier.

        Example:
            >>> class SmallUNet(ocnn.models.UNet):
            ...     def config_network(self):
            ...         super().config_network()
            ...         self.encoder_channel, self.encoder_blocks = [16, 32, 64], [1, 1]
            ...         self.decoder_channel, self.decoder_blocks = [64, 32, 32], [1, 1]
            >>> SmallUNet(3, 10).encoder_stages
            2
        """
        self.encoder_channel = [32, 32, 64, 128, 256]
        self.decoder_channel = [256, 256, 128, 96, 96]
        self.encoder_blocks = [2, 3, 4, 6]
        self.decoder_blocks = [2, 2, 2, 2]
        self.head_channel = 64
        self.bottleneck = 1
        self.resblk: Callable[..., nn.Module] = OctreeResBlock2

    def _check_config(self) -> None:
        if (
            len(self.encoder_channel) <= self.encoder_stages
            or len(self.decoder_channel) <= self.decoder_stages
            or self.decoder_stages > self.encoder_stages
        ):
            raise ValueError(
                "config_network must set one more channel count than block count, for the encoder "
                "and for the decoder, and no more decoder stages than encoder stages."
            )

    def unet_encoder(self, data: Tensor, octree: Octree, depth: int) -> dict[int, Tensor]:
        """Runs the encoder.

        Args:
            data: The input features, of shape (nodes, in_channels).
            octree: The octree of the batch.
            depth: The depth of the nodes in `data`.

        Returns:
            The features at each depth from `depth` to `depth - encoder_stages`, keyed by depth.
        """
        check_depth(self, depth, self.encoder_stages)
        convd = {depth: self.conv1(data, octree, depth)}
        for i in range(self.encoder_stages):
            fine = depth - i
            data = self.downsample[i](convd[fine], octree, fine)
            convd[fine - 1] = self.encoder[i](data, octree, fine - 1)
        return convd

    def unet_decoder(self, convd: dict[int, Tensor], octree: Octree, depth: int) -> Tensor:
        """Runs the decoder.

        Args:
            convd: The encoder's features, as `unet_encoder` returns them.
            octree: The octree of the batch.
            depth: The coarsest depth in `convd`, where the decoder starts.

        Returns:
            The features at `depth + decoder_stages`, of shape (nodes, decoder_channel[-1]).
        """
        # Removing each level once it is used lets inference free its memory early. The dict is
        # copied first, so that a caller who keeps it finds it unchanged.
        convd = dict(convd)
        data = convd.pop(depth)
        for i in range(self.decoder_stages):
            fine = depth + i + 1
            data = self.upsample[i](data, octree, fine - 1)
            data = torch.cat([convd.pop(fine), data], dim=1)
            data = self.decoder[i](data, octree, fine)
        return data

    def forward(
        self, data: Tensor, octree: Octree, depth: int, query_pts: Tensor | None = None
    ) -> Tensor:
        """Computes the class scores of each query point, or of each node.

        Args:
            data: The input features, of shape (nodes, in_channels).
            octree: The octree of the batch.
            depth: The depth of the nodes in `data`. It must be at least the number of encoder
                stages, which is 4 by default.
            query_pts: The points to label, of shape (N, 4): x, y and z in [-1, 1], and the index of
                the sample in the batch.

        Returns:
            Logits of shape (N, out_channels), or (nodes, out_channels) without `query_pts`.
        """
        coarsest = depth - self.encoder_stages
        data = self.unet_decoder(self.unet_encoder(data, octree, depth), octree, coarsest)
        if query_pts is None:
            return self.header(data)
        depth = coarsest + self.decoder_stages
        return point_scores(self.octree_interp, self.header, data, octree, depth, query_pts)
