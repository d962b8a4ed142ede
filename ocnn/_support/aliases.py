"""Makes a front end answer to the import names of the library that it replaces."""

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def is_aliased(name: str, front_end: str) -> bool:
    """Whether `import name` already gives our front end. Raises if it gives another package."""
    module = sys.modules.get(name)
    if module is not None and getattr(module, "__front_end__", None) != front_end:
        raise RuntimeError(
            f"{name} has already been imported, and code may hold its classes. Call "
            f"{front_end}.install() before the first import of {name}."
        )
    return module is not None


def alias_package(name: str, children: dict[str, ModuleType], **attributes: Any) -> ModuleType:
    """Makes an importable package. An attribute hides a child of the same name."""
    package = importlib.util.module_from_spec(ModuleSpec(name, None, is_package=True))
    vars(package).update(children | attributes)
    sys.modules[name] = package
    sys.modules.update({f"{name}.{child}": module for child, module in children.items()})
    return package
