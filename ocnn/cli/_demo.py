"""`ocnn demo`"""

import argparse
from pathlib import Path

from ocnn.cli._options import add_overwrite


def register(subparsers: argparse._SubParsersAction) -> None:
    summary = "train a small UNet on generated scenes, and draw its prediction"
    parser = subparsers.add_parser("demo", help=summary, description=summary)
    parser.add_argument(
        "-o", "--output", type=Path, default="ocnn-demo.png", help="the picture (%(default)s)"
    )
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="as in train.device=cpu")
    add_overwrite(parser)
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> None:
    from ocnn.train._demo import run_demo

    run_demo(args.output, args.overrides, args.overwrite)
