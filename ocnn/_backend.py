"""The environment variables, what a GPU is like, and whether Triton can run on it."""

import functools
import importlib
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

_AUTOTUNE_MODES = ("off", "quick", "full")

_FLAG_DEFAULTS = {
    "OCNN_DISABLE_TRITON": False,
    "OCNN_ALLOW_TF32": True,
    "OCNN_AUTOSAVE_AUTOTUNE": True,
    "TRITON_PRINT_AUTOTUNING": False,
    "TRITON_INTERPRET": False,
}
_OLDEST_TRITON = (3, 6)


def flag(name: str) -> bool:
    text = os.environ.get(name, "").strip().lower()
    if not text:
        return _FLAG_DEFAULTS[name]
    if text in ("1", "true", "on", "yes"):
        return True
    if text in ("0", "false", "off", "no"):
        return False
    raise ValueError(f"The environment variable {name} is {text!r}; set it to 0 or 1.")


# The public switch, `ocnn.nn.octree_conv.DISABLE_TRITON`, lives above most who need it, and so
# adds itself here. OCNN_DISABLE_TRITON gives only its first value.
triton_vetoes: list[Callable[[], bool]] = []


def triton_disabled() -> bool:
    for veto in triton_vetoes:  # noqa: SIM110, a generator costs more than the check.
        if veto():
            return True
    return False


def autotune_mode() -> str:
    mode = os.environ.get("OCNN_AUTOTUNE", "").strip().lower() or "quick"
    if mode not in _AUTOTUNE_MODES:
        raise ValueError(
            f"The environment variable OCNN_AUTOTUNE is {mode!r}; set it to off, quick or full."
        )
    return mode


def cache_path() -> Path:
    # os.path.expanduser, unlike Path's, does not raise for a user without a home.
    root = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    path = os.environ.get("OCNN_AUTOTUNE_CACHE_PATH") or f"{root}/ocnn/autotune.json"
    return Path(os.path.expanduser(path))  # noqa: PTH111


def candidates_path() -> Path | None:
    path = os.environ.get("OCNN_AUTOTUNE_CANDIDATES")
    return Path(path).expanduser() if path else None


def settings() -> dict[str, object]:
    """The value in force of every variable."""
    return {
        "OCNN_AUTOTUNE": autotune_mode(),
        "OCNN_AUTOTUNE_CACHE_PATH": cache_path(),
        "OCNN_AUTOTUNE_CANDIDATES": candidates_path(),
        **{name: int(flag(name)) for name in _FLAG_DEFAULTS},
    }


class Gpu(NamedTuple):
    name: str
    vendor: str
    architecture: str
    shared_memory: int  # bytes that one program may use
    multiprocessors: int
    warp_size: int = 32

    @property
    def has_tf32(self) -> bool:
        return self.vendor != "amd" or self.architecture == "gfx942"


@functools.cache
def gpu_of(device: torch.device) -> Gpu:
    if flag("TRITON_INTERPRET"):
        return Gpu("interpreter", "interpreter", "interpreter", 1 << 20, 32)
    card: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        vendor, architecture = "amd", card.gcnArchName.split(":")[0]
        shared_memory = card.shared_memory_per_block
    else:
        vendor, architecture = "nvidia", f"sm_{card.major}{card.minor}"
        shared_memory = card.shared_memory_per_block_optin
    return Gpu(
        card.name, vendor, architecture, shared_memory, card.multi_processor_count, card.warp_size
    )


@functools.cache
def triton_obstacle(device: torch.device, dtype: torch.dtype = torch.float32) -> str | None:
    """Why the Triton kernels cannot serve such tensors, or None if they can."""
    interpreted = flag("TRITON_INTERPRET")
    if device.type != "cuda" and not (interpreted and device.type == "cpu"):
        return f"the device is {device.type}, not a CUDA or ROCm GPU"
    if dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return f"the kernels do not support {dtype}"
    if interpreted and dtype == torch.bfloat16:
        return "Triton's interpreter multiplies bfloat16 wrongly"
    try:
        import triton

        # Any folder named triton imports, and has no version.
        version = tuple(map(int, re.findall(r"\d+", triton.__version__)[:2]))
    except Exception as error:  # A broken installation fails in many ways.
        return f"Triton cannot be imported ({error})"
    if version < _OLDEST_TRITON:
        return f"Triton {triton.__version__} is older than 3.6, which comes with torch 2.10"
    try:
        launch = importlib.import_module("ocnn._launch")
    except ImportError as error:
        return f"Triton {triton.__version__} lacks what the kernels need; upgrade ocnn ({error})"
    if interpreted:
        return None
    if torch.version.hip is None and torch.cuda.get_device_capability(device) < (8, 0):
        return f"{torch.cuda.get_device_name(device)} is older than compute capability 8.0"
    try:
        triton.runtime.driver.active.get_current_target()
    except Exception as error:  # Triton builds its driver here, and fails in many ways.
        return (
            "Triton cannot start; it needs a C compiler, Python's headers and a writable "
            f"TRITON_CACHE_DIR ({error})"
        )
    try:
        launch.probe_kernel().load(device)
    except Exception as error:  # Such as a card, or a later release, that we do not know.
        return f"Triton {triton.__version__} cannot build a kernel for this card ({error})"
    return None


def describe(device: torch.device | str) -> str:
    """The backend that convolutions use on `device`, with the reason if it is not Triton."""
    device = torch.device(device)
    obstacle = "OCNN_DISABLE_TRITON is set" if triton_disabled() else triton_obstacle(device)
    if obstacle:
        return f"PyTorch ({obstacle})"
    if flag("TRITON_INTERPRET"):
        return "Triton's interpreter (TRITON_INTERPRET is set)"
    return f"Triton on {torch.cuda.get_device_name(device)}"
