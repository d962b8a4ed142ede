"""`ocnn evaluate`"""

import argparse

from ocnn._support import printable
from ocnn.cli._options import add_model_options, model_options
from ocnn.cli._predict import exit_if_any_failed


def register(subparsers: argparse._SubParsersAction) -> None:
    summary = "score a trained model on labelled files, by class and by file"
    parser = subparsers.add_parser("evaluate", help=summary, description=summary)
    add = parser.add_argument
    add("checkpoint", metavar="CHECKPOINT", help="a checkpoint, or a run's folder for its best")
    paths = add("files", nargs="+", metavar="PATH", help="by default, the run's validation files")
    # With nargs="*", argparse would refuse paths that follow an option.
    paths.required = False
    add("-o", "--output", metavar="DIR", help="a folder for report.json and pictures")
    add("--label-field", metavar="NAME", help="the field with the truth (that of training)")
    add("--no-maps", action="store_true", help="draw no error maps")
    add_model_options(parser)
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> None:
    from ocnn.train import evaluate
    from ocnn.train._prediction import is_first_process
    from ocnn.train._tasks import find_checkpoint

    checkpoint = find_checkpoint(args.checkpoint)
    evaluation = evaluate(
        checkpoint,
        args.files,
        args.output,
        label_field=args.label_field,
        maps=not args.no_maps,
        **model_options(args),
    )
    if not is_first_process():
        return
    total = len(evaluation.files) + len(evaluation.failed)
    summary = f"Scored {len(evaluation.files)} of {total} files with {printable(checkpoint)}"
    if evaluation.files:
        print(evaluation)
        summary += f": {printable(args.output)}" if args.output else ""
    print(summary)
    exit_if_any_failed(evaluation.failed.values())
