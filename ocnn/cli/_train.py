"""`ocnn train`"""

import argparse


def register(subparsers: argparse._SubParsersAction) -> None:
    summary = "train a classifier or a segmenter on point files, or resume a run"
    parser = subparsers.add_parser("train", help=summary, description=summary)
    parser.add_argument("config", metavar="CONFIG", help="a YAML file")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="as in data.root=scans")
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> None:
    from ocnn.train import load_config, train

    train(load_config(args.config, args.overrides))
