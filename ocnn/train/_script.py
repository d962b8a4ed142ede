"""The command line of a script that trains one task."""

import argparse
from collections.abc import Sequence

from ocnn._command import exit_on_error
from ocnn.train._config_file import load_config
from ocnn.train._loop import train
from ocnn.train._task import Task


def main(task_type: type[Task], argv: Sequence[str] | None = None) -> None:
    """Parses `CONFIG [key=value ...]` and trains `task_type`."""
    parser = argparse.ArgumentParser(description=f"Train a network for {task_type.name}.")
    parser.add_argument("config", help="a YAML file")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="as in train.epochs=5")
    with exit_on_error(parser.prog):
        args = parser.parse_args(argv)
        train(load_config(args.config, args.overrides, task_type.schema), task_type)
