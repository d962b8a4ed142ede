"""Blocks that combine the layers of ocnn.nn."""

from ocnn.modules.modules import (
    Conv1x1,
    Conv1x1Bn,
    Conv1x1BnRelu,
    Conv1x1Gn,
    Conv1x1GnRelu,
    FcBnRelu,
    InputFeature,
    OctreeConvBn,
    OctreeConvBnRelu,
    OctreeConvGn,
    OctreeConvGnRelu,
    OctreeDeconvBnRelu,
    OctreeDeconvGnRelu,
)
from ocnn.modules.resblocks import (
    OctreeResBlock,
    OctreeResBlock2,
    OctreeResBlockGn,
    OctreeResBlocks,
)

__all__ = [
    "Conv1x1",
    "Conv1x1Bn",
    "Conv1x1BnRelu",
    "Conv1x1Gn",
    "Conv1x1GnRelu",
    "FcBnRelu",
    "InputFeature",
    "OctreeConvBn",
    "OctreeConvBnRelu",
    "OctreeConvGn",
    "OctreeConvGnRelu",
    "OctreeDeconvBnRelu",
    "OctreeDeconvGnRelu",
    "OctreeResBlock",
    "OctreeResBlock2",
    "OctreeResBlockGn",
    "OctreeResBlocks",
]
