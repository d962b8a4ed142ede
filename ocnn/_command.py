"""How a command-line program ends."""

import contextlib
import os
import sys
from collections.abc import Iterator

from ocnn._text import printable

# What a shell reports for a program that SIGINT or SIGPIPE has ended.
_INTERRUPTED, _PIPE_CLOSED = 130, 141


@contextlib.contextmanager
def exit_on_error(program: str) -> Iterator[None]:
    """Ends with a message and status 1 on a fault that the user can mend.

    Ctrl-C, and a reader such as `head` that has had enough, end the program in silence.
    """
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
