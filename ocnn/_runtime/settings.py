"""The environment variables that ocnn reads, and the switches that a program sets as it runs.

`docs/tuning.md` describes them. A switch is set by assigning to a name in a public module.
"""

import os
import sys
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

_AUTOTUNE_MODES = ("off", "quick", "full")

_FLAG_DEFAULTS = {
    "OCNN_DISABLE_TRITON": False,
    "OCNN_ALLOW_TF32": True,
    "OCNN_AUTOSAVE_AUTOTUNE": True,
    "OCNN_QUICK_START": True,
    "OCNN_PROGRESS": True,
    "TRITON_PRINT_AUTOTUNING": False,
    "TRITON_INTERPRET": False,
}


def flag(name: str) -> bool:
    """The value of an on/off variable."""
    text = os.environ.get(name, "").strip().lower()
    if not text:
        return _FLAG_DEFAULTS[name]
    if text in ("1", "true", "on", "yes"):
        return True
    if text in ("0", "false", "off", "no"):
        return False
    raise ValueError(f"The environment variable {name} is {text!r}; set it to 0 or 1.")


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


def current_settings() -> dict[str, object]:
    """The value in force of every variable."""
    return {
        "OCNN_AUTOTUNE": autotune_mode(),
        "OCNN_AUTOTUNE_CACHE_PATH": cache_path(),
        "OCNN_AUTOTUNE_CANDIDATES": candidates_path(),
        **{name: int(flag(name)) for name in _FLAG_DEFAULTS},
    }


# Switches


@dataclass
class _Switches:
    DISABLE_TRITON: bool = False
    allow_tf32: bool = True


switches = _Switches()


def expose_switch(module_name: str, switch: str) -> None:
    """Makes a switch follow the module's variable of that name, which the engine cannot import."""

    class ModuleWithSwitch(ModuleType):
        def __setattr__(self, name: str, value: Any) -> None:
            super().__setattr__(name, value)
            if name == switch:
                setattr(switches, name, bool(value))

    module = sys.modules[module_name]
    module.__class__ = ModuleWithSwitch
    setattr(module, switch, getattr(module, switch))
