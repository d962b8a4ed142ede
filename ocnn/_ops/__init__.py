"""The differentiable operations behind the layers. Each picks its route and owns its gradient."""

from ocnn._ops.conv import (
    ConvCall,
    MappedConv,
    check_operands,
    convolve,
    convolve_mapped,
    differentiable_backend,
    noted_calls,
    project,
    releases_context,
    rows_through,
)
from ocnn._ops.pool import (
    Groups,
    TritonMaxPool,
    TritonRunMeans,
    blend_repeatably,
    window_maxima,
    window_means,
    window_sums,
)
from ocnn._ops.rows import (
    blend_rows,
    dense,
    gather_rows,
    scatter_rows,
    suits_row_kernels,
)
