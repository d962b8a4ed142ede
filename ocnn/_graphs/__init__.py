"""Runs a model as CUDA graphs, over point clouds that change from call to call.

A graph has fixed shapes and addresses. So each call's octree and tensors are copied into buffers
with room to spare, and the model is captured once on those. `docs/graphs.md` has the design.
"""

from ocnn._graphs.forward import graphed

__all__ = ["graphed"]
