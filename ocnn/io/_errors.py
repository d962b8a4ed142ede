"""The errors, warnings and checks that every format needs."""

import contextlib
import inspect
import os
import warnings
from collections.abc import Iterator
from pathlib import Path

PathLike = str | os.PathLike[str]

NAME_THE_COLUMNS = "name the columns with columns=[...], or with data.columns in a config"
"""Advice that suits callers of the functions and users of the commands alike."""


@contextlib.contextmanager
def naming_errors(path: Path) -> Iterator[None]:
    """Puts `path` in front of each `ValueError`, so that a parser need only give the cause."""
    try:
        yield
    except ValueError as error:
        if str(error).startswith(f"{path}: "):
            raise
        raise ValueError(f"{path}: {error}") from error
    except MemoryError as error:
        raise MemoryError(f"{path}: too large for this machine's memory. Split it.") from error


def warn(path: Path, message: str) -> None:
    """Issues a warning about a file, attributed to the code that called `ocnn.io`."""
    level, frame = 1, inspect.currentframe()
    while frame and frame.f_globals["__name__"].startswith("ocnn.io"):
        level, frame = level + 1, frame.f_back
    warnings.warn(f"{path}: {message}", stacklevel=level)


def excerpt(text: bytes | str) -> str:
    """A piece of a file, shortened and escaped for a message."""
    text = (text.decode(errors="replace") if isinstance(text, bytes) else text).strip()
    return repr(text if len(text) <= 60 else f"{text[:60]}...")


def damaged(cause: str) -> ValueError:
    """The error for a file that breaks the rules of its format."""
    return ValueError(f"{cause}. The file is truncated or damaged: copy or export it again.")


def check_rows(promised: int, what: str, found: int) -> None:
    """Refuses a header's count unless it is the number of rows that were found."""
    if promised != found:
        raise damaged(f"the header promises {promised:,} {what}, but there are {found:,}")


def check_size(count: int, what: str, needed: int, available: int) -> None:
    """Refuses a header's `count` of items unless the file has the `needed` bytes for them."""
    if needed > available:
        raise damaged(
            f"the header promises {count:,} {what} in {needed:,} bytes, "
            f"but only {max(available, 0):,} follow"
        )


def is_same_file(existing: Path, other: Path) -> bool:
    """Whether `other` is the file or folder `existing`, under any name."""
    # The path "new/../scan.las" must be resolved, as it does not exist until "new" has been made.
    resolved = other.resolve()
    return resolved.exists() and resolved.samefile(existing)


def check_distinct(source: Path, destination: Path) -> None:
    """Refuses a `destination` that is `source` under any name."""
    if is_same_file(source, destination):
        raise ValueError(
            f"writing {destination} would replace the input {source.name}. Write somewhere else."
        )
