"""The differentiable operations behind the layers. Each picks its route and owns its gradient."""

from ocnn._ops.conv import (
    ConvCall,
    check_operands,
    convolve,
    general_backend,
    noted_calls,
    project,
)
from ocnn._ops.copies import cast_together
from ocnn._ops.groups import Groups, blend_repeatably
from ocnn._ops.mapped import MappedConv, convolve_mapped, rows_through
from ocnn._ops.masked_norm import masked_batch_norm
from ocnn._ops.pool import TritonMaxPool, TritonRunMeans
from ocnn._ops.release import releases_context
from ocnn._ops.rows import (
    blend_rows,
    dense,
    gather_rows,
    scatter_rows,
    suits_row_kernels,
)
from ocnn._ops.windows import window_maxima, window_means, window_sums
