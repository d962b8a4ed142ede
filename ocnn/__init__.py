"""Octree sparse convolution for PyTorch, on Triton kernels."""

from ocnn import dataset, io, models, modules, nn, octree, tuning, utils
from ocnn._version import __version__

__all__ = ["__version__", "dataset", "io", "models", "modules", "nn", "octree", "tuning", "utils"]
classes = __all__
