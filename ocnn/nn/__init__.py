"""Layers on octrees.

Features are (rows, channels), in the order of the keys. The rows are all nodes of a level, or with
`nempty=True` only the non-empty ones. Layers are called as `layer(data, octree, depth)`, where
`depth` is that of the input.
"""

from ocnn.nn import kernels as kernels
from ocnn.nn.octree2col import col2octree, octree2col
from ocnn.nn.octree2vox import Octree2Voxel, octree2voxel
from ocnn.nn.octree_align import octree_align, search_value
from ocnn.nn.octree_conv import OctreeConv, OctreeDeconv
from ocnn.nn.octree_conv_s import OctreeConvK1, OctreeConvK2, OctreeDeconvK2
from ocnn.nn.octree_conv_t import OctreeConvT, OctreeConvTriton, convert_conv_triton
from ocnn.nn.octree_drop import DropPath, OctreeDropPath
from ocnn.nn.octree_dwconv import OctreeDWConv
from ocnn.nn.octree_gconv import OctreeGroupConv
from ocnn.nn.octree_interp import (
    OctreeInterp,
    OctreeUpsample,
    octree_linear_pts,
    octree_nearest_pts,
)
from ocnn.nn.octree_norm import OctreeBatchNorm, OctreeGroupNorm, OctreeInstanceNorm, OctreeNorm
from ocnn.nn.octree_pad import octree_depad, octree_pad
from ocnn.nn.octree_pool import (
    OctreeAvgPool,
    OctreeGlobalPool,
    OctreeMaxPool,
    OctreeMaxUnpool,
    octree_avg_pool,
    octree_global_pool,
    octree_max_pool,
    octree_max_unpool,
)

__all__ = [
    "DropPath",
    "Octree2Voxel",
    "OctreeAvgPool",
    "OctreeBatchNorm",
    "OctreeConv",
    "OctreeConvK1",
    "OctreeConvK2",
    "OctreeConvT",
    "OctreeConvTriton",
    "OctreeDWConv",
    "OctreeDeconv",
    "OctreeDeconvK2",
    "OctreeDropPath",
    "OctreeGlobalPool",
    "OctreeGroupConv",
    "OctreeGroupNorm",
    "OctreeInstanceNorm",
    "OctreeInterp",
    "OctreeMaxPool",
    "OctreeMaxUnpool",
    "OctreeNorm",
    "OctreeUpsample",
    "col2octree",
    "convert_conv_triton",
    "octree2col",
    "octree2voxel",
    "octree_align",
    "octree_avg_pool",
    "octree_depad",
    "octree_global_pool",
    "octree_linear_pts",
    "octree_max_pool",
    "octree_max_unpool",
    "octree_nearest_pts",
    "octree_pad",
    "search_value",
]
