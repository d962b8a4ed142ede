"""The Triton kernels on features, and their launchers. Importing this package imports Triton.

A launcher allocates the outputs and launches a kernel with the config that it is given. Its tensors
must be contiguous, 16-byte aligned and on one device. Sums are accumulated in float32, in an order
that depends only on the inputs, the config and the GPU model, so a repeated call gives the same
bits. The exception is `scatter_add_rows`, which adds with atomics.
"""

from ocnn._kernels.concatenate import Concatenation
from ocnn._kernels.conv.launchers import launcher_for, load_launchers
from ocnn._kernels.conv.plan import pair_plan, tile_plan
from ocnn._kernels.general import general_launcher
from ocnn._kernels.norm import NormLauncher, norm_launcher
from ocnn._kernels.rows import gather_rows, max_pool, max_unpool, scatter_add_rows
from ocnn._kernels.segments import run_means

__all__ = [
    "Concatenation",
    "NormLauncher",
    "gather_rows",
    "general_launcher",
    "launcher_for",
    "load_launchers",
    "max_pool",
    "max_unpool",
    "norm_launcher",
    "pair_plan",
    "run_means",
    "scatter_add_rows",
    "tile_plan",
]
