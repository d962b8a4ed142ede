"""`ocnn export`"""

import argparse

from ocnn._export import require_onnx
from ocnn._support import printable
from ocnn.cli._options import add_overwrite, add_own_code


def register(subparsers: argparse._SubParsersAction) -> None:
    summary = "write a trained model as one ONNX file, which takes points and gives probabilities"
    parser = subparsers.add_parser("export", help=summary, description=summary)
    add = parser.add_argument
    add("checkpoint", metavar="CHECKPOINT", help="a checkpoint, or a run's folder for its best")
    add("-o", "--output", required=True, metavar="FILE", help="the file, such as model.onnx")
    add_overwrite(parser)
    add_own_code(parser)
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> None:
    require_onnx()  # Its extra includes that of training, so one install command is enough.
    from ocnn.train import export

    difference = export(
        args.checkpoint,
        args.output,
        overwrite=args.overwrite,
        task_type=args.task_type,
        network=args.network,
    )
    print(f"Wrote {printable(args.output)}. onnxruntime is within {difference:.1g} of PyTorch.")
