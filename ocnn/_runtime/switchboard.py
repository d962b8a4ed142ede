"""The settings that a program changes while it runs, by assigning to a name in a public module."""

import sys
from dataclasses import dataclass
from types import ModuleType
from typing import Any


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
