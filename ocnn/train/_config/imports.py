"""The user's own code, named by an import path. A path from a checkpoint is never imported."""

import contextlib
import importlib
import operator
import sys
import traceback
from pathlib import Path
from typing import Any

from ocnn import minkowski, spconv


def is_import_path(name: str | None) -> bool:
    return bool(name and {".", ":"} & set(name))


def last_name(path: str) -> str:
    """That of the class, which stays the same when its file moves."""
    return path.replace(":", ".").rpartition(".")[2]


def imported(path: str, key: str) -> Any:
    """The class or function "package.module:Name" or "file.py:Name", as given under `key`."""
    place, _, name = path.rpartition(":" if ":" in path else ".")
    if not place or not name.replace(".", "_").isidentifier() or path.endswith(".py"):
        raise ValueError(f"{key} takes package.module:Name or file.py:Name, not {path!r}.")
    file = Path(place).expanduser().absolute() if place.endswith(".py") else None
    if file and not file.is_file():
        raise FileNotFoundError(f"{key}: there is no file {file}.")
    # Code that was written for these libraries is used as it is.
    for front_end in spconv, minkowski:
        with contextlib.suppress(RuntimeError):  # The original is in use, and stays so.
            front_end.install()
    # The folder comes first, as for a script, but must not hide what ocnn imports later.
    folder = str(file.parent if file else Path.cwd())
    sys.path.insert(0, folder)
    try:
        importlib.invalidate_caches()
        module = importlib.import_module(file.stem if file else place)
    except Exception as error:
        raise ValueError(f"{key}: {place} cannot be imported. {describe_failure(error)}") from error
    finally:
        sys.path.remove(folder)
        sys.path += [folder] * (folder not in sys.path)
    if file and not file.samefile(getattr(module, "__file__", None) or file.parent):
        raise ValueError(f"{key}: another module is named {file.stem} too. Rename {file}.")
    try:
        return operator.attrgetter(name)(module)
    except AttributeError:
        raise ValueError(f"{key}: {place} has no {name}. Check the name.") from None


def describe_failure(error: Exception) -> str:
    """An error of the user's code, with the last line of theirs that it came through."""
    libraries = Path(__file__).parents[2], Path(sys.base_prefix, "lib")
    lines = [
        f" ({Path(frame.filename).name}, line {frame.lineno}: {frame.line})"
        for frame in traceback.extract_tb(error.__traceback__)
        if frame.line
        and "-packages" not in frame.filename
        and not any(map(Path(frame.filename).is_relative_to, libraries))
    ]
    return f"{type(error).__name__}: {str(error).rstrip('.')}{''.join(lines[-1:])}."
