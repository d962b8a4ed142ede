"""Every layer that is not a convolution, behind one calling convention."""

import pytest
import torch

from ocnn import nn

CHANNELS = 8


def _centres(octree, depth):
    *cell, sample = octree.xyzb(depth, True)
    return torch.stack([(axis + 0.3) / 2 ** (depth - 1) - 1 for axis in cell] + [sample], 1)


def _pool_and_unpool(x, octree, depth, nempty):
    pooled, indices = nn.OctreeMaxPool(nempty, True)(x, octree, depth)
    return nn.OctreeMaxUnpool(nempty)(pooled, indices, octree, depth - 1)


def _columns_and_back(x, octree, depth, nempty):
    columns = nn.octree2col(x, octree, depth, "311", 1, nempty)
    return nn.col2octree(columns, octree, depth, "311", 1, nempty)


def _layer(cls, *args, at_points=False):
    def run(x, octree, depth, nempty):
        query = [_centres(octree, depth)] if at_points else []
        with x.device:
            layer = cls(*args, nempty=nempty)
        return layer(x, octree, depth, *query)

    return run


# (data, octree, depth, nempty) -> a tensor whose first axis runs through the samples in order.
OPERATORS = {
    "padding": lambda x, o, d, nempty: (nn.octree_pad if nempty else nn.octree_depad)(x, o, d),
    "columns": _columns_and_back,
    "voxels": _layer(nn.Octree2Voxel),
    "align": lambda x, o, d, nempty: nn.octree_align(x, o, o, d, nempty),
    "max_pool": _layer(nn.OctreeMaxPool),
    "unpool": _pool_and_unpool,
    "avg_pool": _layer(nn.OctreeAvgPool, 3, 2),
    "global_pool": _layer(nn.OctreeGlobalPool),
    "linear_interp": _layer(nn.OctreeInterp, "linear", at_points=True),
    "nearest_interp": _layer(nn.OctreeInterp, "nearest", at_points=True),
    "linear_upsample": _layer(nn.OctreeUpsample, "linear"),
    "nearest_upsample": _layer(nn.OctreeUpsample, "nearest"),
    "group_norm": _layer(nn.OctreeGroupNorm, CHANNELS, 2),
    "instance_norm": _layer(nn.OctreeInstanceNorm, CHANNELS),
}

every_operator = pytest.mark.parametrize("operator", OPERATORS.values(), ids=OPERATORS)
