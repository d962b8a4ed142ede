"""`ocnn predict`"""

import argparse
import sys
from collections.abc import Collection
from pathlib import Path

from ocnn._support import printable
from ocnn.cli._options import add_model_options, model_options


def register(subparsers: argparse._SubParsersAction) -> None:
    summary = "label point files with a trained model"
    parser = subparsers.add_parser("predict", help=summary, description=summary)
    add = parser.add_argument
    add("checkpoint", metavar="CHECKPOINT", help="a checkpoint, or a run's folder for its best")
    add("files", nargs="+", metavar="FILE", help="a point file, or a folder of them")
    add("-o", "--output", required=True, metavar="DIR", help="the folder for the results")
    add("--label-field", metavar="NAME", help="the field to write (that of training)")
    add("--confidence", action="store_true", help="add a field: the winning probability")
    add("--probabilities", action="store_true", help="add a field for each class: its probability")
    add("--format", metavar="laz|las|ply|...", help="the format of the copies (each input's)")
    for option, effect in (
        ("--only-from", "change only points that have these labels, as in 0,1"),
        ("--only-to", "change only points that the network gives these classes"),
    ):
        add(option, nargs="+", action="extend", metavar="LABEL", help=effect)
    add("--resume", action="store_true", help="skip the files that a killed job has finished")
    add("--no-preview", action="store_true", help="draw no pictures")
    add_model_options(parser)
    parser.set_defaults(run=_run)


def exit_if_any_failed(reasons: Collection[str]) -> None:
    if reasons:
        sys.exit("\n".join(f"ocnn: error: {printable(why)}" for why in reasons))


def _run(args: argparse.Namespace) -> None:
    from ocnn.train import predict
    from ocnn.train._prediction import is_first_process
    from ocnn.train._reports import format_scores
    from ocnn.train._tasks import find_checkpoint

    checkpoint = find_checkpoint(args.checkpoint)
    report = predict(
        checkpoint,
        args.files,
        args.output,
        label_field=args.label_field,
        preview=not args.no_preview,
        confidence=args.confidence,
        probabilities=args.probabilities,
        format=args.format,
        only_from=args.only_from or (),
        only_to=args.only_to or (),
        resume=args.resume,
        **model_options(args),
    )
    if not is_first_process():
        return
    if checkpoint != Path(args.checkpoint):
        print(f"Checkpoint: {printable(checkpoint)}")
    if report.scores:
        print(
            f"Scores against the labels that the files came with:\n{format_scores(report.scores)}"
        )
    if report.kept:
        counts = ", ".join(f"{count:,} of class {label}" for label, count in report.kept.items())
        print(f"Kept the labels of {sum(report.kept.values()):,} points: {counts}")
    if report.unlabelled:
        print(
            f"Left {report.unlabelled:,} rows without a class: they had none, and were given none"
        )
    if report.skipped:
        print(f"Skipped {len(report.skipped)} files that an earlier job had finished")
    total = len(report.written) + len(report.failed)
    print(f"Labelled {len(report.written)} of {total} files: {printable(args.output)}")
    exit_if_any_failed(report.failed.values())
