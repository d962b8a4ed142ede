"""Optional dependencies."""

import importlib
from types import ModuleType


def require(module: str, extra: str) -> ModuleType:
    """Imports `module`, or says how to install the extra that brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        # The `ocnn` on PyPI is another project, so the command must name a path.
        raise ModuleNotFoundError(
            f"This needs the package {error.name!r}, which is not installed. "
            f'In a clone of ocnn, run: pip install ".[{extra}]"',
            name=error.name,
        ) from error
