"""`ocnn.models.UNet` as a user would write it, from single layers and with no fused block."""

from torch import Tensor, cat, nn

from benchmarks.libraries import Widths
from benchmarks.scenes import CHANNELS, CLASSES
from ocnn.nn import OctreeConv, OctreeDeconv, OctreeInterp
from ocnn.octree import Octree


class HandWrittenUNet(nn.Module):
    def __init__(self, widths: Widths) -> None:
        super().__init__()
        enc, dec = widths.encoder_channel, widths.decoder_channel
        self.stem = _Unit(OctreeConv(CHANNELS, enc[0], nempty=True))
        self.down, self.encoder, self.up, self.decoder = (nn.ModuleList() for _ in range(4))
        for i, count in enumerate(widths.encoder_blocks):
            self.down.append(_Unit(OctreeConv(enc[i], enc[i + 1], 2, 2, nempty=True)))
            self.encoder.append(_Stage(enc[i + 1], enc[i + 1], count))
        for i, count in enumerate(widths.decoder_blocks):
            self.up.append(_Unit(OctreeDeconv(dec[i], dec[i + 1], 2, 2, nempty=True)))
            self.decoder.append(_Stage(dec[i + 1] + enc[-i - 2], dec[i + 1], count))
        self.interp = OctreeInterp("nearest", nempty=True)
        self.head = nn.Sequential(
            nn.Linear(dec[-1], widths.head_channel, bias=False),
            nn.BatchNorm1d(widths.head_channel),
            nn.ReLU(inplace=True),
            nn.Linear(widths.head_channel, CLASSES),
        )

    def forward(self, x: Tensor, octree: Octree, depth: int, points: Tensor) -> Tensor:
        x, skips = self.stem(x, octree, depth), []
        for down, stage in zip(self.down, self.encoder, strict=True):
            skips.append(x)
            x = stage(down(x, octree, depth), octree, depth - 1)
            depth -= 1
        for up, stage in zip(self.up, self.decoder, strict=True):
            x = stage(cat([skips.pop(), up(x, octree, depth)], 1), octree, depth + 1)
            depth += 1
        return self.head(self.interp(x, octree, depth, points))


class _Unit(nn.Module):
    def __init__(self, conv: OctreeConv, relu: bool = True) -> None:
        super().__init__()
        self.conv, self.norm = conv, nn.BatchNorm1d(conv.out_channels)
        self.activation = nn.ReLU(inplace=True) if relu else nn.Identity()

    def forward(self, x: Tensor, octree: Octree, depth: int) -> Tensor:
        return self.activation(self.norm(self.conv(x, octree, depth)))


class _Block(nn.Module):
    def __init__(self, c_in: int, c_out: int) -> None:
        super().__init__()
        self.first = _Unit(OctreeConv(c_in, c_out, nempty=True))
        self.second = _Unit(OctreeConv(c_out, c_out, nempty=True), relu=False)
        projection = nn.Linear(c_in, c_out, bias=False), nn.BatchNorm1d(c_out)
        self.shortcut = nn.Identity() if c_in == c_out else nn.Sequential(*projection)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x: Tensor, octree: Octree, depth: int) -> Tensor:
        y = self.second(self.first(x, octree, depth), octree, depth)
        return self.relu(y + self.shortcut(x))


class _Stage(nn.ModuleList):
    def __init__(self, c_in: int, c_out: int, count: int) -> None:
        super().__init__(_Block(c_out if i else c_in, c_out) for i in range(count))

    def forward(self, x: Tensor, octree: Octree, depth: int) -> Tensor:
        for block in self:
            x = block(x, octree, depth)
        return x
