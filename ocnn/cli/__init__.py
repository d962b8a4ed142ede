"""The `ocnn` command."""

import argparse
import sys
from collections.abc import Sequence

from ocnn._text import printable
from ocnn._version import __version__
from ocnn.cli import _demo, _info, _predict, _train, _tune

# Each has `register(subparsers)`, which sets `run`, and imports what is slow only inside `run`.
_COMMANDS = (_demo, _train, _predict, _tune, _info)

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> None:
    """Runs a subcommand. A fault in its input ends the process with a message and status 1."""
    parser = argparse.ArgumentParser(
        prog="ocnn", description="Octree sparse convolution for PyTorch."
    )
    parser.add_argument("--version", action="version", version=f"ocnn {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in _COMMANDS:
        command.register(subparsers)
    args = parser.parse_args(argv)
    try:
        args.run(args)
    except (ValueError, OSError, FloatingPointError, ModuleNotFoundError) as error:
        sys.exit(f"ocnn: error: {printable(error)}")
    except KeyboardInterrupt:
        sys.exit(130)
