"""Networks written for spconv. `python -m tests.spconv.programs FILE [--ours]`

Without `--ours`, the real spconv runs them and saves weights and results. With it, the same code
runs on ocnn, loads those weights strictly, and compares.
"""

import importlib
import itertools
import sys
from collections import OrderedDict

import numpy as np
import torch
from torch import nn

from tests.tolerances import assert_close

IS_OURS = "--ours" in sys.argv
if IS_OURS:
    importlib.import_module("ocnn").spconv.install()

import spconv as package  # noqa: E402
import spconv.pytorch as spconv  # noqa: E402
from cumm import tensorview  # noqa: E402
from spconv.pytorch.utils import PointToVoxel  # noqa: E402
from spconv.utils import Point2VoxelCPU3d  # noqa: E402

assert float(package.__version__[2:]) >= 2.2
package.constants.SPCONV_USE_DIRECT_TABLE = False


def stage(conv):
    norm = nn.BatchNorm1d(conv.out_channels, eps=1e-3, momentum=0.01)
    return spconv.SparseSequential(OrderedDict(conv=conv, norm=norm, relu=nn.ReLU()))


class Residual(spconv.SparseModule):
    def __init__(self, c_in, c_out, key):
        super().__init__()
        self.first = stage(spconv.SubMConv3d(c_in, c_out, 3, padding=1, indice_key=key))
        self.second = spconv.SubMConv3d(c_out, c_out, 3, bias=False, indice_key=key)
        shortcut = nn.Identity() if c_in == c_out else spconv.SubMConv3d(c_in, c_out, 1)
        self.shortcut = spconv.SparseSequential(shortcut)

    def forward(self, x):
        out = self.second(self.first(x)) + self.shortcut(x)
        return out.replace_feature(out.features.relu())


class UNet(nn.Module):
    def __init__(self, widths=(8, 12, 16)):
        super().__init__()
        self.stem = stage(spconv.SubMConv3d(4, widths[0], 5, padding=1, indice_key="stem"))
        self.down, self.up, self.join = (nn.ModuleList() for _ in range(3))
        for i, (fine, coarse) in enumerate(itertools.pairwise(widths)):
            down = stage(spconv.SparseConv3d(fine, coarse, 2, 2, indice_key=f"down{i}"))
            self.down.append(
                spconv.SparseSequential(down, Residual(coarse, coarse, f"level{i + 1}"))
            )
            self.up.append(stage(spconv.SparseInverseConv3d(coarse, fine, 2, f"down{i}")))
            self.join.append(Residual(2 * fine, fine, f"level{i}"))
        self.head = spconv.SubMConv3d(widths[0], 5, 1, padding=1)

    def forward(self, x):
        levels = [self.stem(x)]
        for down in self.down:
            levels.append(down(levels[-1]))
        x = levels.pop()
        for up, join in zip(self.up[::-1], self.join[::-1], strict=True):
            x = join(spconv.JoinTable()([up(x), levels.pop()]))
        return self.head(x).features


def backbone():
    """As SECOND's: layers of stride 2 that widen the set, and last one along the height alone."""
    layers = [stage(spconv.SubMConv3d(4, 8, 3, algo=spconv.ConvAlgo.Native))]
    for level, padding in enumerate([1, 1, (0, 1, 1)]):
        layers += stage(spconv.SparseConv3d(8, 8, 3, 2, padding)), Residual(8, 8, f"level{level}")
    last = stage(spconv.SparseConv3d(8, 6, (3, 1, 1), (2, 1, 1), bias=False))
    return spconv.SparseSequential(*layers, last, spconv.ToDense())


def layers(axes):
    def of(kind, *args, **options):
        return getattr(spconv, f"{kind}{axes}d")(*args, **options)

    sizes, steps = (3, 1, 5, 3)[:axes], (2, 3, 1, 1)[:axes]
    return {
        "dilated": [of("SubMConv", 4, 3, sizes, 2, dilation=steps)],
        "widening": [of("SparseConv", 4, 3, 3, 1, 1)],
        "uneven": [
            of("SparseConv", 4, 3, sizes, steps, 1, 2, indice_key="key"),
            of("SparseInverseConv", 3, 2, sizes, "key"),
        ],
        "pointwise": [of("SparseConv", 4, 3, 1), of("SparseConvTranspose", 3, 2, 1)],
        "sampling": [of("SparseConv", 4, 3, 1, 2)],
        "transposed": [of("SparseConvTranspose", 4, 3, 3, steps, 1)],
        "dilated transposed": [of("SparseConvTranspose", 4, 3, 3, 2, 0, 2)],
        "inverse of one tap": [
            of("SparseConv", 4, 3, 1, indice_key="key"),
            of("SparseInverseConv", 3, 2, 1, "key"),
        ],
        # On a CPU, spconv raises a negative maximum to zero.
        "pooled": [nn.ReLU(), of("SparseMaxPool", 3, 2, 1)],
    }


def voxels(shape):
    indices = (torch.rand(2, *shape) < 0.03).nonzero().int()
    indices = indices[torch.randperm(len(indices))]
    return spconv.SparseConvTensor(torch.randn(len(indices), 4), indices, np.array(shape), 2)


def main():
    torch.manual_seed(0)
    inputs = {3: voxels([41, 22, 25]), 2: voxels([60, 51])}
    inputs |= {1: voxels([900]), 4: voxels([7, 6, 11, 8])}
    cloud = (torch.rand(3000, 4) * 9 - 1).mul(10).round().div(10)  # Many lie on a voxel's face.
    cases = {"unet": (UNet(), 3), "backbone": (backbone(), 3)}
    for axes in inputs:
        for name, parts in layers(axes).items():
            cases[f"{name} {axes}"] = spconv.SparseSequential(*parts, spconv.ToDense()), axes

    saved = torch.load(sys.argv[1]) if IS_OURS else {}
    results = {}
    for name, (net, axes) in cases.items():
        net.load_state_dict(saved.setdefault(("weights", name), net.state_dict()))
        with torch.no_grad():
            results[name] = net(inputs[axes])
    settings = [0.7, 0.6, 1.1], [0, -0.5, 0, 7, 6, 7.5], 4, 300, 3
    arrays = Point2VoxelCPU3d(*settings).point_to_voxel(tensorview.from_numpy(cloud.numpy()))
    grouped = *PointToVoxel(*settings).generate_voxel_with_id(cloud), *(a.numpy() for a in arrays)
    results |= {f"grouped {i}": torch.as_tensor(part) for i, part in enumerate(grouped)}

    link = spconv.SparseConv3d(4, 4, 3, 2, 1, indice_key="a")(inputs[3]).indice_dict["a"]
    # The order of the output rows differs, so the pairs name their cells.
    rows, outputs = link.indice_pairs.long()
    results["pairs"] = torch.cat(
        [rows[..., None], link.out_indices[outputs] * (rows >= 0)[..., None]], 2
    )
    results["pair counts"] = link.indice_pair_num
    voxeliser = PointToVoxel(*settings)
    results["grid"] = torch.tensor(voxeliser.vsize + voxeliser.coors_range + voxeliser.grid_stride)

    for name, got in results.items():
        print(name)
        want = saved.setdefault(name, got)
        assert got.dtype == want.dtype and want.any()
        assert_close(got, want, torch.float32)
    torch.save(saved, sys.argv[1])


main()
