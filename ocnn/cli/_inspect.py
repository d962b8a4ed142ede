"""`ocnn inspect`"""

import argparse
import shlex
from pathlib import Path

from ocnn._support import printable
from ocnn.cli._options import add_file_unit, add_overwrite


def register(subparsers: argparse._SubParsersAction) -> None:
    summary = "tell what point files hold, and write a config that suits them"
    parser = subparsers.add_parser("inspect", help=summary, description=summary)
    add = parser.add_argument
    add("paths", nargs="+", metavar="PATH", help="a point file, or a folder of them")
    add("--config", metavar="FILE", help="write a config for `ocnn train` to this new file")
    add("--task", choices=("segmentation", "classification"), help="(judged from the data)")
    add("--label-field", metavar="NAME", help="the field with the labels (judged from the data)")
    add("--columns", metavar="x,y,z,...", help="names for the columns of files without a header")
    add_file_unit(parser)
    add_overwrite(parser)
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> None:
    from ocnn.train import inspect_data
    from ocnn.train._inspection import check_is_new

    # Reading a survey takes a while, so a name that is taken is refused first.
    if args.config is not None and not args.overwrite:
        check_is_new(Path(args.config).expanduser())
    columns = args.columns and [name.strip() for name in args.columns.split(",")]
    inspection = inspect_data(
        args.paths,
        task=args.task,
        label_field=args.label_field,
        columns=columns,
        file_unit=args.file_unit,
    )
    print(inspection, flush=True)
    if args.config is not None:
        inspection.write_config(args.config, overwrite=args.overwrite)
        print(f"\nWrote the config. Next: ocnn train {printable(shlex.quote(args.config))}")
