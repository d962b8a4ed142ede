"""A checkpoint as one ONNX file."""

from ocnn.train._export.checkpoint import export
