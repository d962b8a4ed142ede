"""Small octrees, and the way to the dense float64 grids on which the oracles work."""

import pytest
import torch

from ocnn.octree import Octree, Points
from tests.tolerances import assert_close

both_modes = pytest.mark.parametrize("nempty", [False, True], ids=["all", "nempty"])


def clouds(sizes=(120, 50), seed=0):
    """Slabs that reach the walls in x and y, dense enough for nodes to have neighbours."""
    generator = torch.Generator().manual_seed(seed)
    extent = torch.tensor([1.0, 1.0, 0.15])
    return [(torch.rand(size, 3, generator=generator) * 2 - 1) * extent for size in sizes]


def queries(samples):
    """(N, 4): the points of a list of clouds, each with the index of its cloud."""
    return torch.cat([torch.nn.functional.pad(x, (0, 1), value=i) for i, x in enumerate(samples)])


def build(samples=None, depth=4, **box):
    samples = clouds() if samples is None else samples
    xyz, batch_id = queries(samples).split(3, dim=1)
    normals = torch.nn.functional.normalize(xyz.float())
    octree = Octree(depth, 2, len(samples))
    octree.build_octree(Points(xyz, normals, batch_id=batch_id, batch_size=len(samples)), **box)
    return octree


def features(octree, depth, nempty, channels=3, dtype=torch.float32):
    keys = octree.key(depth, nempty)
    return torch.randn(len(keys), channels).to(keys.device, dtype)


def to_dense(data, octree, depth, nempty, fill=0.0):
    """(rows, C) -> float64 (B, C, S, S, S)."""
    x, y, z, b = octree.xyzb(depth, nempty)
    shape = (octree.batch_size, *[2**depth] * 3, data.shape[1])
    grid = data.new_full(shape, fill, dtype=torch.float64)
    return grid.index_put((b, x, y, z), data.double()).movedim(4, 1)


def from_dense(grid, octree, depth, nempty):
    x, y, z, b = octree.xyzb(depth, nempty)
    return grid.movedim(1, 4)[b, x, y, z]


def assert_same_function(function, oracle, *inputs, precision=None):
    """The output, and the gradient of each input, against the oracle run in float64."""
    precision = precision or inputs[0].dtype
    narrow = [x.detach().requires_grad_() for x in inputs]
    wide = [x.detach().double().requires_grad_() for x in inputs]
    got, want = function(*narrow), oracle(*wide)
    assert got.dtype == inputs[0].dtype
    assert_close(got, want, precision)
    cotangent = torch.randn_like(got)
    got_grads = torch.autograd.grad(got, narrow, cotangent)
    want_grads = torch.autograd.grad(want, wide, cotangent.double())
    for got_grad, want_grad in zip(got_grads, want_grads, strict=True):
        assert_close(got_grad, want_grad, precision)
