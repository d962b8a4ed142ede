"""Makes this package answer to spconv's import names."""

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch

from ocnn.spconv.core import ConvAlgo

# The release whose API and behaviour we follow. Programs choose their code path by it.
_VERSION = "2.3.8"
_SUBMODULES = ("conv", "core", "functional", "modules", "pool", "tables", "utils")


def install() -> None:
    """Makes `import spconv` and its submodules give ours, for the rest of this process.

    Call it before anything imports spconv, and also in a process that is spawned. If cumm is not
    installed, `cumm.tensorview.from_numpy` is provided too, for `utils.Point2VoxelCPU3d`.

    Raises:
        RuntimeError: The real spconv has already been imported.

    Example:
        ```python
        import ocnn

        ocnn.spconv.install()

        import spconv.pytorch as spconv
        ```
    """
    ours = sys.modules["ocnn.spconv"]
    if sys.modules.get("spconv.pytorch") is ours:
        return
    if sys.modules.get("spconv") is not None:
        raise RuntimeError(
            "spconv has already been imported, and code may hold its classes. Call "
            "ocnn.spconv.install() before the first import of spconv."
        )
    for name in _SUBMODULES:
        sys.modules[f"spconv.pytorch.{name}"] = getattr(ours, name)
    # Programs set switches in `constants`, and none of them means anything here.
    children = {"pytorch": ours, "core": ours.core, "utils": ours.utils}
    children["constants"] = _module("spconv.constants")
    _register("spconv", children, __version__=_VERSION, ConvAlgo=ConvAlgo)
    if importlib.util.find_spec("cumm") is None:
        _register("cumm", {"tensorview": _module("cumm.tensorview", from_numpy=torch.from_numpy)})


def _register(name: str, children: dict[str, ModuleType], **attributes: Any) -> None:
    sys.modules[name] = _module(name, **children, **attributes)
    sys.modules.update({f"{name}.{child}": module for child, module in children.items()})


def _module(name: str, **attributes: Any) -> ModuleType:
    module = importlib.util.module_from_spec(ModuleSpec(name, None, is_package=True))
    vars(module).update(attributes)
    return module
