"""Segmentation by a residual U-Net."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ocnn.models._parts import check_depth, down, head, up
from ocnn.modules import OctreeConvBnRelu, OctreeResBlock2, OctreeResBlocks
from ocnn.nn import OctreeInterp
from ocnn.octree import Octree


class UNet(nn.Module):
    """A residual encoder and decoder, joined at each depth by concatenation.

    `interp` is 'linear' or 'nearest'. Extra keywords are ignored. For other widths or stage
    counts, override `config_network`.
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
        self.octree_interp = OctreeInterp(interp, nempty)
        self.header = head(dec[-1], out_channels, self.head_channel)

    def config_network(self) -> None:
        """Sets the architecture. Each list of channels is one longer than its list of blocks."""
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
        """The features of each depth, from `depth` down to `depth - encoder_stages`."""
        check_depth(self, depth, self.encoder_stages)
        convd = {depth: self.conv1(data, octree, depth)}
        for i in range(self.encoder_stages):
            fine = depth - i
            data = self.downsample[i](convd[fine], octree, fine)
            convd[fine - 1] = self.encoder[i](data, octree, fine - 1)
        return convd

    def unet_decoder(self, convd: dict[int, Tensor], octree: Octree, depth: int) -> Tensor:
        """From the encoder's coarsest `depth` to the features at `depth + decoder_stages`."""
        # A copy, so that in inference each level is freed once it is used, unless a caller has it.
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
        """(rows, in_channels) -> logits (N, out_channels), or one row per node without a query.

        `query_pts` is (N, 4): x, y and z in [-1, 1], and the index of the sample.
        """
        coarsest = depth - self.encoder_stages
        data = self.unet_decoder(self.unet_encoder(data, octree, depth), octree, coarsest)
        if query_pts is not None:
            data = self.octree_interp(data, octree, coarsest + self.decoder_stages, query_pts)
        return self.header(data)
