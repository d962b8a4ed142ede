"""MinkUNet34 against MinkowskiEngine's API. `spconv_models.UNet` is the same for spconv's."""

from typing import Any

from torch import Tensor, nn

import ocnn.minkowski as ME
from benchmarks.libraries import Widths
from benchmarks.scenes import CHANNELS, CLASSES
from ocnn.minkowski.resnet_block import BasicBlock


class MinkUNet(nn.Module):
    def __init__(self, widths: Widths) -> None:
        super().__init__()
        enc, dec = widths.encoder_channel, widths.decoder_channel
        self.stem = _unit(ME.MinkowskiConvolution(CHANNELS, enc[0], 5, dimension=3))
        self.encoder, self.upsample, self.decoder = (nn.ModuleList() for _ in range(3))
        for i, count in enumerate(widths.encoder_blocks):
            down = _unit(ME.MinkowskiConvolution(enc[i], enc[i], 2, 2, dimension=3))
            self.encoder.append(nn.Sequential(down, *_blocks(enc[i], enc[i + 1], count)))
        for i, count in enumerate(widths.decoder_blocks):
            up = ME.MinkowskiConvolutionTranspose(dec[i], dec[i + 1], 2, 2, dimension=3)
            self.upsample.append(_unit(up))
            c_in = dec[i + 1] + enc[len(self.encoder) - 1 - i]
            self.decoder.append(nn.Sequential(*_blocks(c_in, dec[i + 1], count)))
        self.head = ME.MinkowskiConvolution(dec[-1], CLASSES, 1, bias=True, dimension=3)

    def forward(self, inputs: dict[str, Any]) -> Tensor:
        x, skips = self.stem(ME.SparseTensor(inputs["features"], inputs["indices"])), []
        for stage in self.encoder:
            skips.append(x)
            x = stage(x)
        for up, stage in zip(self.upsample, self.decoder, strict=True):
            x = stage(ME.cat(skips.pop(), up(x)))
        return self.head(x).F.index_select(0, inputs["voxel_of_point"])


def _unit(conv: ME.MinkowskiConvolution | ME.MinkowskiConvolutionTranspose) -> nn.Module:
    norm = ME.MinkowskiBatchNorm(conv.out_channels)
    return nn.Sequential(conv, norm, ME.MinkowskiReLU(inplace=True))


def _blocks(c_in: int, c_out: int, count: int) -> list[nn.Module]:
    shortcut = None
    if c_in != c_out:
        projection = ME.MinkowskiConvolution(c_in, c_out, 1, dimension=3)
        shortcut = nn.Sequential(projection, ME.MinkowskiBatchNorm(c_out))
    first = BasicBlock(c_in, c_out, downsample=shortcut, dimension=3)
    return [first, *(BasicBlock(c_out, c_out, dimension=3) for _ in range(count - 1))]
