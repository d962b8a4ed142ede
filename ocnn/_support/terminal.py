"""What a command prints, and how it ends."""

import contextlib
import os
import shlex
import sys
import unicodedata
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import TextIO

# What a shell reports for a program that SIGINT or SIGPIPE has ended.
_INTERRUPTED, _PIPE_CLOSED = 130, 141


def printable(text: object) -> str:
    """Escapes what the terminal cannot show, so that a name can neither drive it nor fail."""
    shown = "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return shown.encode(encoding, "backslashreplace").decode(encoding)


def override(key: str, value: object) -> str:
    """`key=value` for a message, quoted so that it can be pasted into a shell."""
    return f"{key}={shlex.quote(str(value))}"


def table(rows: Iterable[Sequence[str]], sides: str) -> list[str]:
    """The lines of a table. `sides` has "<" or ">" for each column, to align it left or right."""
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join(
            format(cell, f"{side}{width - _width(cell) + len(cell)}")
            for cell, side, width in zip(row, sides, widths, strict=True)
        ).rstrip()
        for row in cells
    ]


def _width(text: str) -> int:
    """The columns that `text` takes: two for a Chinese character, and none for an accent."""
    spacing = (c for c in text if unicodedata.category(c) not in ("Mn", "Me"))
    return sum(2 if unicodedata.east_asian_width(c) in ("W", "F") else 1 for c in spacing)


def is_screen(stream: TextIO | None) -> bool:
    """Whether a progress bar can redraw itself there: in a terminal or a notebook, not a file."""
    return stream is not None and (
        stream.isatty() or type(stream).__module__.startswith("ipykernel")
    )


@contextlib.contextmanager
def exit_on_error(program: str) -> Iterator[None]:
    """Ends with a message and status 1 on a fault that the user can mend.

    Ctrl-C, and a reader such as `head` that closes the pipe, end the program in silence.
    Warnings are shown without the line of source that issued them.
    """
    format_warning = warnings.formatwarning
    warnings.formatwarning = lambda message, *_, **__: f"{program}: warning: {printable(message)}\n"
    try:
        yield
        _flush()
    except BrokenPipeError:
        sys.exit(_PIPE_CLOSED)
    except (ValueError, OSError, FloatingPointError, ModuleNotFoundError) as error:
        sys.exit(f"{program}: error: {printable(error)}")
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
    finally:
        warnings.formatwarning = format_warning
        # An error that is on its way out matters more than output that was lost.
        with contextlib.suppress(OSError):
            _flush()


def _flush() -> None:
    try:
        print(end="", flush=True)
    except OSError:
        # Python flushes once more as it exits, and would report the same failure.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise
