"""A device without float64, such as Apple's MPS, is never given that type. CUDA plays the part."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ocnn import nn
from ocnn.octree import Octree, Points
from tests.tolerances import assert_each_close


class NoFloat64OnTheGpu(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out = op(*args, **(kwargs or {}))
        tensors = [leaf for leaf in tree_leaves(out) if isinstance(leaf, torch.Tensor)]
        assert not any(t.is_cuda and t.dtype == torch.float64 for t in tensors), op
        return out


@pytest.mark.gpu
def test_building_and_interpolating(monkeypatch):
    def results(xyz):
        octree, plain = Octree.from_points(xyz * 50, depth=4), Octree(4)
        assert octree.device == xyz.device == plain.build_octree(Points(xyz)).device
        data = octree.get_input_feature("LP", nempty=True)
        return [
            plain.get_input_feature("L"),
            octree.cell_centers(3),
            octree.to_points().points,
            nn.OctreeUpsample(nempty=True)(nn.octree_max_pool(data, octree, 4, True), octree, 3),
            *(
                nn.OctreeInterp(method, True)(data, octree, 4, queries)
                for method in ("nearest", "linear")
                for queries in (octree.query_points, octree.query_points.tolist())
            ),
        ]

    xyz = torch.rand(300, 3)
    want = results(xyz)
    monkeypatch.setattr("ocnn._support.tensors._WITHOUT_FLOAT64", {"cuda"})
    monkeypatch.setattr("ocnn.nn.octree_conv.DISABLE_TRITON", True)
    with NoFloat64OnTheGpu():
        got = results(xyz.cuda())
    assert_each_close(got, want, torch.float32)
