"""The Triton kernels of voxel sets. Importing this package imports Triton."""

from ocnn.spconv._triton.reach import coordinates_of, reached_keys
from ocnn.spconv._triton.table import fill_table

__all__ = ["coordinates_of", "fill_table", "reached_keys"]
