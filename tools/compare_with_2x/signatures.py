"""The public names of ocnn 2.3.3, and how their parameters compare with ours."""

import importlib
import inspect
from collections.abc import Iterator
from typing import Any

# Name, kind and default of each parameter; None for what cannot be called.
Signature = list[tuple[str, str, str | None]] | None

_PACKAGES = ("octree", "nn", "nn.kernels", "modules", "models", "dataset", "utils")
_NOT_REEXPORTED = (
    "ocnn.nn.octree_conv:DISABLE_TRITON",
    "ocnn.nn.octree_conv:OctreeConvBase",
    "ocnn.nn.octree_conv:octree_conv",
    "ocnn.nn.octree_conv:octree_deconv",
    "ocnn.nn.octree_conv_t:octree_conv_triton",
    "ocnn.nn.octree_dwconv:octree_dwconv",
    "ocnn.nn.octree_interp:octree_nearest_upsample",
    "ocnn.nn.kernels.config:allow_tf32",
    "ocnn.modules.modules:ckpt_conv_wrapper",
)
_SPECIAL_METHODS = ("__init__", "__call__", "__getitem__", "__len__")


def public_paths() -> list[str]:
    """'module:name' or 'module:Class.method' for all that the imported ocnn offers."""
    paths = set(_NOT_REEXPORTED)
    for package in (importlib.import_module(f"ocnn.{name}") for name in _PACKAGES):
        for name in package.__all__:
            value = getattr(package, name)
            paths.add(f"{package.__name__}:{name}")
            if _is_from_ocnn(value) and package.__name__ != "ocnn.nn.kernels":
                paths.add(f"{value.__module__}:{name}")
            if inspect.isclass(value):
                paths.update(f"{package.__name__}:{name}.{member}" for member in members(value))
    return sorted(paths)


def _is_from_ocnn(value: Any) -> bool:
    return getattr(value, "__module__", "").startswith("ocnn.")


def members(cls: type) -> Iterator[str]:
    """The public methods and class attributes that ocnn defines, inherited ones included."""
    for base in filter(_is_from_ocnn, cls.__mro__):
        yield from (name for name in vars(base) if name[0] != "_" or name in _SPECIAL_METHODS)


def signature_at(path: str) -> Signature:
    """Raises ImportError or AttributeError if the imported ocnn has no such name."""
    module, names = path.split(":")
    value: Any = importlib.import_module(module)
    for name in names.split("."):
        value = getattr(value, name)
    if inspect.isclass(value) or not callable(value):
        return None
    return [
        (p.name, p.kind.name, None if p.default is p.empty else _show(p.default))
        for p in inspect.signature(value).parameters.values()
    ]


def _show(default: Any) -> str:
    if inspect.isclass(default):
        return default.__name__
    return repr(float(default) if type(default) is int else default)


def accepts_every_call(ours: Signature, theirs: Signature) -> bool:
    """Ours may add optional parameters at the end, and defaults where they had none."""
    if ours is None or theirs is None:
        return ours == theirs
    if [kind for _, kind, _ in theirs] == ["VAR_POSITIONAL", "VAR_KEYWORD"]:
        return True  # A wrapper that does not show its parameters.
    ours_named, theirs_named = ([p for p in s if p[1] != "VAR_KEYWORD"] for s in (ours, theirs))
    if len(ours_named) < len(theirs_named):
        return False
    if theirs_named != theirs and ours_named == ours:
        return False
    shared = zip(ours_named, theirs_named, strict=False)
    added = ours_named[len(theirs_named) :]
    return all(a[:2] == b[:2] and b[2] in (None, a[2]) for a, b in shared) and all(
        default is not None for _, _, default in added
    )
