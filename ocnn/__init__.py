"""Octree sparse convolution for PyTorch, on Triton kernels."""

from ocnn import dataset, io, minkowski, models, modules, nn, octree, spconv, tuning, utils
from ocnn._export import export_onnx
from ocnn._graphs import graphed
from ocnn._version import __version__

__all__ = [
    "__version__",
    "dataset",
    "export_onnx",
    "graphed",
    "io",
    "minkowski",
    "models",
    "modules",
    "nn",
    "octree",
    "spconv",
    "tuning",
    "utils",
]
