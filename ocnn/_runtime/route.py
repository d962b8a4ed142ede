"""The one place that decides which implementation runs a call."""

import enum
import functools
import re

import torch

from ocnn._runtime.modes import Mode, current_mode
from ocnn._runtime.settings import flag, switches
from ocnn._runtime.triton_cache import writable_cache

TRITON_DISABLED = "OCNN_DISABLE_TRITON is set"

_OLDEST_TRITON = (3, 6)


class Route(enum.Enum):
    """How a call is run.

    Convolutions have all four routes. Everything else has a Triton kernel, and one PyTorch
    implementation that serves the other three.
    """

    TRITON = enum.auto()
    """Launch the Triton kernels."""
    PYTORCH = enum.auto()
    """Run the memory-saving PyTorch implementation."""
    OPERATOR = enum.auto()
    """Record a registered operator, which takes one of the two routes above when it runs."""
    COMPOSITE = enum.auto()
    """Use only out-of-place PyTorch operators, which `torch.func` can transform."""


def choose_route(
    device: torch.device,
    dtype: torch.dtype = torch.float32,
    use_triton: bool = True,
    mode: Mode | None = None,
) -> Route:
    """The route for tensors on `device` that are computed in `dtype`.

    Args:
        use_triton: False if the caller wants PyTorch even where Triton could run.
        mode: By default, the current one.
    """
    mode = current_mode() if mode is None else mode
    if mode is Mode.EAGER or mode is Mode.CAPTURED:
        runs_triton = use_triton and why_not_triton(device, dtype) is None
        return Route.TRITON if runs_triton else Route.PYTORCH
    # Tracers and transforms see only PyTorch operators, and would miss a kernel launch.
    return Route.COMPOSITE if mode is Mode.TRANSFORMED else Route.OPERATOR


def why_not_triton(device: torch.device, dtype: torch.dtype = torch.float32) -> str | None:
    """Why such tensors cannot take the Triton route, in words for a message. None if they can."""
    return TRITON_DISABLED if switches.DISABLE_TRITON else _probe_triton(device, dtype)


def describe(device: torch.device | str) -> str:
    """The backend that convolutions use on `device`, with the reason if it is not Triton."""
    device = torch.device(device)
    if reason := why_not_triton(device):
        return f"PyTorch ({reason})"
    if flag("TRITON_INTERPRET"):
        return "Triton's interpreter (TRITON_INTERPRET is set)"
    return f"Triton on {torch.cuda.get_device_name(device)}"


@functools.cache
def _probe_triton(device: torch.device, dtype: torch.dtype) -> str | None:
    """Why this machine cannot run the kernels on such tensors, or None if it can."""
    interpreted = flag("TRITON_INTERPRET")
    if device.type != "cuda" and not (interpreted and device.type == "cpu"):
        return f"the device is {device.type}, not a CUDA or ROCm GPU"
    if dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return f"the kernels do not support {dtype}"
    if interpreted and dtype == torch.bfloat16:
        return "Triton's interpreter multiplies bfloat16 wrongly"
    try:
        import triton

        # A stray folder named triton also imports, and fails here for lack of a version.
        version = tuple(map(int, re.findall(r"\d+", triton.__version__)[:2]))
    except Exception as error:  # A broken installation fails in many ways.
        return f"Triton cannot be imported ({error})"
    if version < _OLDEST_TRITON:
        return f"Triton {triton.__version__} is older than 3.6, which comes with torch 2.10"
    try:
        from ocnn._runtime.probe import probe_kernel
    except ImportError as error:
        return f"Triton {triton.__version__} lacks what the kernels need; upgrade ocnn ({error})"
    if interpreted:
        return None
    if torch.version.hip is None and torch.cuda.get_device_capability(device) < (8, 0):
        return f"{torch.cuda.get_device_name(device)} is older than compute capability 8.0"
    try:
        writable_cache()
        triton.runtime.driver.active.get_current_target()
    except Exception as error:  # Triton builds its driver here, and fails in many ways.
        return (
            "Triton cannot start; it needs a C compiler, Python's headers and a writable "
            f"TRITON_CACHE_DIR ({error})"
        )
    try:
        probe_kernel().load(device)
    except Exception as error:  # For example, a card that this Triton does not support.
        return f"Triton {triton.__version__} cannot build a kernel for this card ({error})"
    return None
