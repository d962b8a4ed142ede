"""`ocnn predict`"""

import argparse
import sys

from ocnn._text import printable


def register(subparsers: argparse._SubParsersAction) -> None:
    summary = "label point files with a trained model"
    parser = subparsers.add_parser("predict", help=summary, description=summary)
    add = parser.add_argument
    add("checkpoint", metavar="CHECKPOINT", help="the last.ckpt of a run")
    add("files", nargs="+", metavar="FILE", help="a point file, or a folder of them")
    add("-o", "--output", required=True, metavar="DIR", help="the folder for the results")
    add("--votes", type=int, default=1, metavar="N", help="average N augmented views (1)")
    add("--device", default="auto", help="auto, cpu, cuda or cuda:N (auto)")
    add("--max-points", type=int, metavar="N", help="most points on the GPU (as in training)")
    add("--label-field", metavar="NAME", help="the field to write (that of training)")
    add("--no-preview", action="store_true", help="draw no pictures")
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> None:
    from ocnn.train import predict
    from ocnn.train._scores import format_scores

    report = predict(
        args.checkpoint,
        args.files,
        args.output,
        votes=args.votes,
        device=args.device,
        max_points=args.max_points,
        label_field=args.label_field,
        preview=not args.no_preview,
    )
    if report.scores:
        print(
            f"Scores against the labels that the files came with:\n{format_scores(report.scores)}"
        )
    total = len(report.written) + len(report.failed)
    print(f"Labelled {len(report.written)} of {total} files: {printable(args.output)}")
    if report.failed:
        sys.exit("\n".join(f"ocnn: error: {printable(why)}" for why in report.failed.values()))
