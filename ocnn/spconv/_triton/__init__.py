"""The Triton kernel of voxel sets. Importing this package imports Triton."""

from ocnn.spconv._triton.table import fill_table

__all__ = ["fill_table"]
