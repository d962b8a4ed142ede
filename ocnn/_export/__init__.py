"""Writes a model, with the building of its octree, as one ONNX file of standard operators.

`torch.export` traces a `Pipeline` on a `SymbolicOctree`, and PyTorch's exporter translates the
graph. `docs/onnx.md` has the design. Importing this package does not import ONNX.
"""

from ocnn._export.model import argument_count, export_onnx
from ocnn._export.octree import SymbolicOctree
from ocnn._export.pipeline import Pipeline
from ocnn._export.placement import in_box
from ocnn._export.writing import require_onnx, write_onnx

__all__ = [
    "Pipeline",
    "SymbolicOctree",
    "argument_count",
    "export_onnx",
    "in_box",
    "require_onnx",
    "write_onnx",
]
