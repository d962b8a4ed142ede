"""The Triton kernels that belong to no one design. Importing this package imports Triton.

A launcher allocates the outputs and launches a kernel with the config that it is given. Its tensors
must be contiguous, 16-byte aligned and on one device. Sums are accumulated in float32, in an order
that depends only on the inputs, the config and the GPU model, so a repeated call gives the same
bits. The exception is `scatter_add_rows`, which adds with atomics.
"""

from ocnn._kernels.concatenate import Concatenation, concatenate_kernel
from ocnn._kernels.epilogue import apply_epilogue, scale_and_shift, specialize_with_epilogue
from ocnn._kernels.norm import NormLauncher, given_sums_kernels, norm_launcher
from ocnn._kernels.passes import TwoPasses, begin_pass, end_first_pass
from ocnn._kernels.rows import (
    count_reads,
    gather_kernel,
    gather_rows,
    max_pool,
    max_unpool,
    run_means,
    scatter_add_rows,
)
from ocnn._kernels.tiles import (
    LANES,
    MASKS,
    TILE,
    TilePlanner,
    any_table_kernels,
    gathering_map,
    load_rows,
    partition_kernels,
    tile_plan,
)
