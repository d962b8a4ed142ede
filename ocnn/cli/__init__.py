"""The `ocnn` command."""

import argparse
from collections.abc import Sequence

from ocnn._support import exit_on_error
from ocnn._version import __version__
from ocnn.cli import _info, _training, _tune

# Each has `register(subparsers)`, which gives its commands a `run`.
_COMMANDS = (_training, _tune, _info)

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
    with exit_on_error(parser.prog):
        args, rest = parser.parse_known_args(argv)
        # Before Python 3.12.7, argparse leaves over the overrides that follow an option.
        if "overrides" in args and not any(word.startswith("-") for word in rest):
            args.overrides += rest
        elif rest:
            parser.error(f"unrecognized arguments: {' '.join(rest)}")
        args.run(args)
