"""The Triton kernels of voxel sets. Importing this package imports Triton.

Each is compiled for a number of columns and a type of key, and takes its geometry as arguments.
"""

from ocnn._voxels._triton.reach import cells_of, reached_keys
from ocnn._voxels._triton.table import fill_table
