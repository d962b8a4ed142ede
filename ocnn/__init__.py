"""Octree sparse convolution for PyTorch, on Triton kernels."""

from ocnn._version import __version__

__all__ = ["__version__"]
