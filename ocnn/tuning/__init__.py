"""Searches the full set of kernel configs ahead of training, and saves the winners."""

from ocnn.tuning._full_search import Tuned, format_table
from ocnn.tuning._workloads import Shape, tune_model, tune_shapes

__all__ = ["Shape", "Tuned", "format_table", "tune_model", "tune_shapes"]
