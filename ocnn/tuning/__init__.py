"""Searches the full set of kernel configs ahead of training, and saves the winners."""

import sys as _sys

from ocnn.tuning import _search
from ocnn.tuning._search import Shape, Tuned, format_table, tune_model, tune_shapes

__all__ = ["Shape", "Tuned", "format_table", "tune_model", "tune_shapes"]

# A pickle names the module of each class, and older ones name these.
_sys.modules[f"{__name__}._full_search"] = _sys.modules[f"{__name__}._workloads"] = _search
