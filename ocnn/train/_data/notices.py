"""Warnings that name the file in hand, also from code that is given only its points."""

import contextlib
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path

_file: ContextVar[Path | None] = ContextVar("file", default=None)


@contextlib.contextmanager
def concerning(path: Path) -> Iterator[None]:
    """Puts `path` in front of what `warn_of_cloud` says within the block."""
    token = _file.set(path)
    try:
        yield
    finally:
        _file.reset(token)


def warn_of_cloud(message: str) -> None:
    warnings.warn(f"{_file.get() or 'A cloud'}: {message}", stacklevel=2)
