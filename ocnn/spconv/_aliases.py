"""Makes this package answer to spconv's import names."""

import importlib.util
import sys

import torch

from ocnn._support import alias_package, is_aliased
from ocnn.spconv.core import ConvAlgo

# The release whose API and behaviour we follow. Programs choose their code path by it.
_VERSION = "2.3.8"
_SUBMODULES = ("conv", "core", "functional", "modules", "ops", "pool", "tables", "utils")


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
    if is_aliased("spconv", "ocnn.spconv"):
        return
    ours = sys.modules["ocnn.spconv"]
    for name in _SUBMODULES:
        sys.modules[f"spconv.pytorch.{name}"] = getattr(ours, name)
    children = {"pytorch": ours, "core": ours.core, "utils": ours.utils}
    # Programs set switches in `constants`, and none of them means anything here.
    children["constants"] = alias_package("spconv.constants", {})
    names = {"__front_end__": "ocnn.spconv", "__version__": _VERSION, "ConvAlgo": ConvAlgo}
    alias_package("spconv", children, **names)
    if importlib.util.find_spec("cumm") is None:
        tensorview = alias_package("cumm.tensorview", {}, from_numpy=torch.from_numpy)
        alias_package("cumm", {"tensorview": tensorview})
