"""Writes a model, with the building of its octree, as one ONNX file of standard operators.

`torch.export` traces a `Pipeline` on a `SymbolicOctree`, and PyTorch's exporter translates the
graph. `docs/onnx.md` has the design. Importing this package does not import ONNX.
"""

from ocnn._export.exporting import argument_count, export_onnx, require_onnx, write_onnx
from ocnn._export.octree import SymbolicOctree, in_box
from ocnn._export.pipeline import Pipeline
