"""How code is run: settings, devices, PyTorch's modes, routes, compiling and launching.

Importing this package does not import Triton.
"""

from ocnn._runtime import private_names as private
from ocnn._runtime.compiling import Backlog, Wait, load_all, quiet_waits
from ocnn._runtime.cuda_driver import TensorMap
from ocnn._runtime.cuda_graph import CudaGraph, private_stream
from ocnn._runtime.deferral import (
    Level,
    NotDeferrable,
    Op,
    Rows,
    RowsOfCall,
    active_trace,
    current_trace,
    deferrable,
    is_padding_active,
    padded_rows,
    true_row_count,
    unwatched,
)
from ocnn._runtime.launch import (
    Gpu,
    Kernel,
    Types,
    aligned_cast,
    aligned_contiguous,
    allocate,
    ceil_div,
    gpu_of,
    specialize,
    unaligned,
)
from ocnn._runtime.modes import (
    Mode,
    compute_dtype,
    current_mode,
    is_batched,
    needs_grad,
    outside_compiled_graphs,
    outside_inference_mode,
    savable,
)
from ocnn._runtime.route import (
    TRITON_DISABLED,
    Route,
    choose_route,
    describe,
    why_not_triton,
)
from ocnn._runtime.settings import (
    autotune_mode,
    cache_path,
    candidates_path,
    current_settings,
    expose_switch,
    flag,
    switches,
)
from ocnn._runtime.streams import (
    is_foreign_capture,
    join_side_stream,
    join_stream,
    on_lead_stream,
    on_side_stream,
    one_capture_queue,
    stream_of,
    using_lead_stream,
    using_side_stream,
    zeroed_counters,
)
from ocnn._runtime.tensor_cache import TensorCache, device_constant
from ocnn._runtime.triton_cache import writable_cache
