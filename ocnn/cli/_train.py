"""`ocnn train`"""

import argparse

from ocnn.cli._options import add_task_type


def register(subparsers: argparse._SubParsersAction) -> None:
    summary = "train a classifier or a segmenter on point files, or resume a run"
    parser = subparsers.add_parser("train", help=summary, description=summary)
    parser.add_argument("config", metavar="CONFIG", help="a YAML file")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="as in data.root=scans")
    add_task_type(parser)
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> None:
    from ocnn.train import Config, load_config, train
    from ocnn.train._tasks import find_task

    own = find_task(args.task_type, "") if args.task_type else None
    train(load_config(args.config, args.overrides, own.schema if own else Config), own)
