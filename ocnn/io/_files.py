"""What every format does with a file: name it in errors, and check its size and identity."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

PathLike = str | os.PathLike[str]


@contextlib.contextmanager
def errors_name(path: Path) -> Iterator[None]:
    """Starts each `ValueError` with `path`, so that the parsers need only give the cause."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
    except MemoryError as error:
        raise MemoryError(f"{path}: too large for this machine's memory. Split it.") from error


def damaged(cause: str) -> ValueError:
    """The error for a file that breaks the rules of its format."""
    return ValueError(f"{cause}. The file is truncated or damaged: copy or export it again.")


def check_rows(promised: int, what: str, found: int) -> None:
    """Refuses a header's count unless it is the number of rows that were found."""
    if promised != found:
        raise damaged(f"the header promises {promised:,} {what}, but there are {found:,}")


def check_size(count: int, what: str, needed: int, available: int) -> None:
    """Refuses a header's `count` of items unless the bytes for them are in the file."""
    if needed > available:
        raise damaged(
            f"the header promises {count:,} {what} in {needed:,} bytes, "
            f"but only {max(available, 0):,} follow"
        )


def check_distinct(source: Path, destination: Path) -> None:
    """Refuses a `destination` that is `source` under any name."""
    # Resolved first: "new/../scan.las" does not exist until the folder "new" has been made.
    resolved = destination.resolve()
    if resolved.exists() and resolved.samefile(source):
        raise ValueError(
            f"writing {destination} would replace the input {source.name}. Write somewhere else."
        )
