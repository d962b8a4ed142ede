"""Clouds, hand-written models, and running a file."""

import itertools
import os
import re

import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import ocnn
from ocnn.nn.octree_conv_t import octree_conv_triton
from ocnn.octree import Octree, Points

ORIGIN = torch.tensor([770_500.0, 6_277_500.0, 20.0], dtype=torch.float64)

every_model = pytest.mark.skipif(
    os.environ.get("OCNN_TEST_EXPORTS") != "all", reason="takes minutes; set OCNN_TEST_EXPORTS=all"
)


def scene(count, width, seed=0):
    """Rolling ground with things above it, in map coordinates, with normals and two features."""
    generator = torch.Generator().manual_seed(seed)
    x, y, above = torch.rand(3, count, generator=generator, dtype=torch.float64)
    z = 0.1 * (5 * x + seed).sin() * (3 * y).cos() + (above - 0.7).clamp(min=0)
    normals, features = torch.randn(count, 5, generator=generator).split([3, 2], 1)
    return Points(torch.stack([x, y, z], 1) * width + ORIGIN, normals, features)


def open_file(path, threads=1):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(path, options)


def assert_portable(path):
    """The file names only ONNX's own domain, and no place on this machine."""
    proto, content = onnx.load(path), path.read_bytes()
    assert [(entry.domain, entry.version) for entry in proto.opset_import] == [("", 18)]
    assert not proto.functions
    for place in (ocnn.__path__[0], torch.__path__[0], path.parent):
        assert os.fsencode(place) not in content
    assert not re.search(rb"\w\.py\b|pkg\.(torch|onnxscript)", content)


def run(session, cloud):
    feed = {entry.name: getattr(cloud, entry.name).numpy() for entry in session.get_inputs()}
    return torch.from_numpy(session.run(None, feed)[0])


def call(model, clouds, feature, nempty, per_point=True, **placement):
    octree = Octree.from_points(clouds, **placement)
    queries = [octree.query_points] if per_point else []
    return model(octree.get_input_feature(feature, nempty), octree, octree.depth, *queries)


@torch.no_grad()
def calibrated(model, *arguments, **options):
    """With its norms fitted to some clouds. Left as they are, they hide what inner layers do."""
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm1d):
            layer.momentum = 1.0
    call(model.train(), *arguments, **options)
    return model.eval()


class Conv5(nn.Module):
    """A 5x5x5 convolution, over a table from the octree's search."""

    def __init__(self, in_channels, out_channels, nempty):
        super().__init__()
        self.nempty = nempty
        self.weights = nn.Parameter(0.05 * torch.randn(out_channels, 125, in_channels))
        offsets = torch.tensor([(*o, 0) for o in itertools.product(range(-2, 3), repeat=3)])
        self.register_buffer("offsets", offsets)

    def forward(self, data, octree, depth):
        cells = (torch.stack(octree.xyzb(depth, self.nempty), 1)[:, None] + self.offsets).view(
            -1, 4
        )
        inside = ((cells[:, :3] >= 0) & (cells[:, :3] < 2**depth)).all(1)
        rows = octree.search_xyzb(cells, depth, self.nempty).where(inside, -1)
        return octree_conv_triton(data, self.weights, None, rows.view(data.shape[0], 125))


class HandWritten(nn.Module):
    """Every kind of layer, between ordinary PyTorch. It takes 3 + 1 + 3 + 3 + 2 channels."""

    def __init__(self, nempty):
        super().__init__()
        layers, self.nempty = ocnn.nn, nempty
        self.stem = ocnn.modules.OctreeConvBnRelu(12, 8, [3, 1, 3], nempty=nempty)
        self.depthwise = layers.OctreeDWConv(8, [1, 3, 1], 1, nempty, True, dilation=2)
        self.down = layers.OctreeConv(8, 8, 3, 2, nempty, use_bias=True)
        self.wide, self.searched = layers.OctreeConv(8, 8, 5, 1, nempty), Conv5(8, 8, nempty)
        self.group_norm, self.layer_norm = layers.OctreeNorm(8, "group_norm", 2), nn.LayerNorm(8)
        self.even = layers.OctreeDeconv(8, 8, 2, 1, nempty)
        self.smooth = layers.OctreeAvgPool([3, 1, 1], 1, nempty)
        self.pool = layers.OctreeMaxPool(nempty, return_indices=True)
        self.unpool = layers.OctreeMaxUnpool(nempty)
        self.voxels, self.dense = layers.Octree2Voxel(nempty), nn.Conv3d(8, 8, 3)
        self.mean = layers.OctreeGlobalPool(nempty)
        self.up = layers.OctreeDeconv(8, 8, 2, 2, nempty)
        self.upsample = layers.OctreeUpsample("nearest", nempty)
        self.interp = layers.OctreeInterp("linear", nempty)
        self.head = nn.Sequential(nn.Linear(24, 16), nn.GELU(), nn.Dropout(), nn.Linear(16, 5))
        for layer in (self.depthwise, self.down):
            nn.init.normal_(layer.bias)

    def forward(self, data, octree, depth, query_pts):
        fine = self.stem(data, octree, depth)
        fine = fine + self.depthwise(fine, octree, depth)
        data = self.down(fine, octree, depth)
        data = self.wide(data, octree, depth - 1) + self.searched(data, octree, depth - 1)
        data = self.even(self.group_norm(data, octree, depth - 1), octree, depth - 1)
        data = self.layer_norm(self.smooth(data, octree, depth - 1))
        coarse, winners = self.pool(data, octree, depth - 1)
        data = data + self.unpool(coarse, winners, octree, depth - 2).tanh()
        for level in range(depth - 2, 2, -1):
            coarse, _ = self.pool(coarse, octree, level)
        grid = self.dense(self.voxels(coarse, octree, 2).permute(0, 4, 1, 2, 3))
        summary = grid.amax((2, 3, 4)) + self.mean(data, octree, depth - 1)
        data = data + summary[octree.batch_id(depth - 1, self.nempty)]
        parts = [fine, self.up(data, octree, depth - 1), self.upsample(data, octree, depth - 1)]
        return self.head(self.interp(torch.cat(parts, 1), octree, depth, query_pts))
