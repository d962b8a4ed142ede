"""Networks for spconv's API, in the style of the published toolboxes.

They take a dict, read sizes on the host before their first layer, and write each block by hand.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.libraries import Widths
from benchmarks.scenes import CHANNELS, CLASSES

# Layers of stride 2 drop the last cell of an odd axis, so the grid reaches past the voxels.
_MARGIN = 96


@functools.cache
def _block_class(spconv: Any) -> Any:
    def conv(c_in: int, c_out: int, level: int, bias: bool) -> nn.Module:
        return spconv.SubMConv3d(c_in, c_out, 3, padding=1, bias=bias, indice_key=f"level{level}")

    class ResBlock(spconv.SparseModule):
        def __init__(self, c_in: int, c_out: int, level: int, bias: bool = False) -> None:
            super().__init__()
            self.conv1, self.bn1 = conv(c_in, c_out, level, bias), nn.BatchNorm1d(c_out)
            self.conv2, self.bn2 = conv(c_out, c_out, level, bias), nn.BatchNorm1d(c_out)
            self.relu, shortcut = nn.ReLU(), [nn.Identity()]
            if c_in != c_out:
                shortcut = [spconv.SubMConv3d(c_in, c_out, 1, bias=False), nn.BatchNorm1d(c_out)]  # type: ignore[list-item]
            self.shortcut = spconv.SparseSequential(*shortcut)

        def forward(self, x: Any) -> Any:
            out = self.conv1(x)
            out = out.replace_feature(self.bn1(out.features))
            out = out.replace_feature(self.relu(out.features))
            out = self.conv2(out)
            out = out.replace_feature(self.bn2(out.features))
            out = out.replace_feature(out.features + self.shortcut(x).features)
            return out.replace_feature(self.relu(out.features))

    return ResBlock


def _stage(spconv: Any, conv: Any, *blocks: nn.Module) -> nn.Module:
    return spconv.SparseSequential(conv, nn.BatchNorm1d(conv.out_channels), nn.ReLU(), *blocks)


class UNet(nn.Module):
    """`ocnn.models.UNet`, layer for layer. All layers of a level share their index pairs.

    A MinkUNet widens in the block after each step down, and its head is one layer on the voxels.
    """

    def __init__(self, spconv: Any, widths: Widths, stem_size: int, is_minkunet: bool) -> None:
        super().__init__()
        self.sparse_tensor, self.is_minkunet = spconv.SparseConvTensor, is_minkunet
        enc, dec, block = widths.encoder_channel, widths.decoder_channel, _block_class(spconv)

        def blocks(c_in: int, c_out: int, count: int, level: int) -> list[nn.Module]:
            return [block(c_out if i else c_in, c_out, level) for i in range(count)]

        stem_key = "level0" if stem_size == 3 else "stem"
        stem = spconv.SubMConv3d(CHANNELS, enc[0], stem_size, bias=False, indice_key=stem_key)
        self.stem = _stage(spconv, stem)
        self.encoder, self.upsample, self.decoder = (nn.ModuleList() for _ in range(3))
        for i, count in enumerate(widths.encoder_blocks):
            width = enc[i] if is_minkunet else enc[i + 1]
            down = spconv.SparseConv3d(enc[i], width, 2, 2, bias=False, indice_key=f"down{i}")
            self.encoder.append(_stage(spconv, down, *blocks(width, enc[i + 1], count, i + 1)))
        for i, count in enumerate(widths.decoder_blocks):
            level = len(self.encoder) - 1 - i
            up = spconv.SparseInverseConv3d(dec[i], dec[i + 1], 2, f"down{level}", bias=False)
            self.upsample.append(_stage(spconv, up))
            stage = blocks(dec[i + 1] + enc[level], dec[i + 1], count, level)
            self.decoder.append(spconv.SparseSequential(*stage))
        width = dec[-1] if is_minkunet else widths.head_channel
        hidden = nn.Linear(dec[-1], width, bias=False), nn.BatchNorm1d(width), nn.ReLU(inplace=True)
        self.head = nn.Sequential(*(() if is_minkunet else hidden), nn.Linear(width, CLASSES))

    def forward(self, inputs: dict[str, Any]) -> Tensor:
        indices, voxel_of_point = inputs["indices"], inputs["voxel_of_point"]
        last_sample, *last_cell = indices.amax(0).tolist()
        shape = [cell + _MARGIN for cell in last_cell]
        x = self.stem(self.sparse_tensor(inputs["features"], indices, shape, last_sample + 1))
        skips = []
        for stage in self.encoder:
            skips.append(x)
            x = stage(x)
        for up, stage in zip(self.upsample, self.decoder, strict=True):
            x = up(x)
            x = stage(x.replace_feature(torch.cat([skips.pop().features, x.features], 1)))
        if self.is_minkunet:
            return self.head(x.features).index_select(0, voxel_of_point)
        return self.head(x.features.index_select(0, voxel_of_point))


class Backbone(nn.Module):
    """As CenterPoint's: three layers of stride 2 that widen the set, and one along the height.

    Each level has two residual blocks, whose convolutions have a bias. It adds the tensor of each
    level to its dict, and returns that.
    """

    out_channels = 128

    def __init__(self, spconv: Any, shape: list[int]) -> None:
        super().__init__()
        self.sparse_tensor, self.shape, self.levels = (
            spconv.SparseConvTensor,
            shape,
            nn.ModuleList(),
        )
        c_in = CHANNELS
        for level, width in enumerate((16, 32, 64, 128)):
            if level:
                conv = spconv.SparseConv3d(c_in, width, 3, 2, 1, bias=False)
            else:
                conv = spconv.SubMConv3d(c_in, width, 3, bias=False, indice_key="level0")
            blocks = (_block_class(spconv)(width, width, level, bias=True) for _ in range(2))
            self.levels.append(_stage(spconv, conv, *blocks))
            c_in = width
        window = (1, 1, 3), (1, 1, 2), (0, 0, 1)
        self.out = _stage(spconv, spconv.SparseConv3d(c_in, self.out_channels, *window, bias=False))

    def forward(self, inputs: dict[str, Any]) -> dict[str, Any]:
        indices, scales = inputs["indices"], {}
        x = self.sparse_tensor(inputs["features"], indices.int(), self.shape, inputs["batch_size"])
        for number, level in enumerate(self.levels):
            x = scales[2**number] = level(x)
        inputs.update(encoded=self.out(x), scales=scales)
        return inputs
