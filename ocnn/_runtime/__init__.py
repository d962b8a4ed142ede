"""How code is run: settings, devices, PyTorch's modes, routes, compiling and launching.

Importing this package does not import Triton.
"""

from ocnn._runtime import private_names as private
from ocnn._runtime.backlog import Backlog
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
    unwatched,
)
from ocnn._runtime.device import Gpu, gpu_of
from ocnn._runtime.launch import (
    Kernel,
    Types,
    ceil_div,
    specialize,
    unaligned,
)
from ocnn._runtime.lead_stream import on_lead_stream, using_lead_stream
from ocnn._runtime.loading import load_all
from ocnn._runtime.memory import aligned_cast, aligned_contiguous, allocate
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
from ocnn._runtime.padding import is_padding_active, padded_rows, true_row_count
from ocnn._runtime.progress import Wait, quiet_waits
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
    flag,
)
from ocnn._runtime.side_stream import join_side_stream, on_side_stream, using_side_stream
from ocnn._runtime.streams import (
    current_lane,
    is_foreign_capture,
    join_stream,
    one_capture_lane,
    stream_of,
    zeroed_counters,
)
from ocnn._runtime.switchboard import expose_switch, switches
from ocnn._runtime.tensor_cache import TensorCache, device_constant
from ocnn._runtime.tensor_map import TensorMap
from ocnn._runtime.triton_cache import writable_cache
