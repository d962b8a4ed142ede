"""Prepares a machine for training: searches all kernel configs, and compiles the kernels."""

from ocnn.tuning._search import (
    Shape,
    Tuned,
    finish_compiling,
    format_table,
    tune_model,
    tune_shapes,
)

__all__ = ["Shape", "Tuned", "finish_compiling", "format_table", "tune_model", "tune_shapes"]
