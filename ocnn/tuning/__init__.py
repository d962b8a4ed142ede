"""Prepares a machine for training: searches all kernel configs, and compiles the kernels."""

import sys as _sys

from ocnn.tuning import _search
from ocnn.tuning._search import (
    Shape,
    Tuned,
    finish_compiling,
    format_table,
    tune_model,
    tune_shapes,
)

__all__ = ["Shape", "Tuned", "finish_compiling", "format_table", "tune_model", "tune_shapes"]

# A pickle names the module of each class, and older ones name these.
_sys.modules[f"{__name__}._full_search"] = _sys.modules[f"{__name__}._workloads"] = _search
