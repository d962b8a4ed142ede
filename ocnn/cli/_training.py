"""The commands that go from point files to labels.

Each imports `ocnn.train` only when it runs, since that is slow and needs an extra.
"""

import argparse
import shlex
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ocnn._export import require_onnx
from ocnn._support import printable


def register(subparsers: argparse._SubParsersAction) -> None:
    for add in _add_demo, _add_inspect, _add_train, _add_evaluate, _add_predict, _add_export:
        add(subparsers)


def _add_demo(subparsers: argparse._SubParsersAction) -> None:
    summary = "train a small UNet on generated scenes, and draw its prediction"
    parser = subparsers.add_parser("demo", help=summary, description=summary)
    parser.add_argument(
        "-o", "--output", type=Path, default="ocnn-demo.png", help="the picture (%(default)s)"
    )
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="as in train.device=cpu")
    _add_overwrite(parser)
    parser.set_defaults(run=_demo)


def _demo(args: argparse.Namespace) -> None:
    from ocnn.train._demo import run_demo

    run_demo(args.output, args.overrides, args.overwrite)


def _add_inspect(subparsers: argparse._SubParsersAction) -> None:
    summary = "tell what point files hold, and write a config that suits them"
    parser = subparsers.add_parser("inspect", help=summary, description=summary)
    add = parser.add_argument
    add("paths", nargs="+", metavar="PATH", help="a point file, or a folder of them")
    add("--config", metavar="FILE", help="write a config for `ocnn train` to this new file")
    add("--task", choices=("segmentation", "classification"), help="(judged from the data)")
    add("--label-field", metavar="NAME", help="the field with the labels (judged from the data)")
    add("--columns", metavar="x,y,z,...", help="names for the columns of files without a header")
    _add_file_unit(parser)
    _add_overwrite(parser)
    parser.set_defaults(run=_inspect)


def _inspect(args: argparse.Namespace) -> None:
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


def _add_train(subparsers: argparse._SubParsersAction) -> None:
    summary = "train a classifier or a segmenter on point files, or resume a run"
    parser = subparsers.add_parser("train", help=summary, description=summary)
    parser.add_argument("config", metavar="CONFIG", help="a YAML file")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="as in data.root=scans")
    _add_task_type(parser)
    parser.set_defaults(run=_train)


def _train(args: argparse.Namespace) -> None:
    from ocnn.train import Config, load_config, train
    from ocnn.train._tasks import find_task

    own = find_task(args.task_type, "") if args.task_type else None
    train(load_config(args.config, args.overrides, own.schema if own else Config), own)


def _add_evaluate(subparsers: argparse._SubParsersAction) -> None:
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
    _add_model_options(parser)
    parser.set_defaults(run=_evaluate)


def _evaluate(args: argparse.Namespace) -> None:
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
        **_model_options(args),
    )
    if not is_first_process():
        return
    total = len(evaluation.files) + len(evaluation.failed)
    summary = f"Scored {len(evaluation.files)} of {total} files with {printable(checkpoint)}"
    if evaluation.files:
        print(evaluation)
        summary += f": {printable(args.output)}" if args.output else ""
    print(summary)
    _exit_if_any_failed(evaluation.failed.values())


def _add_predict(subparsers: argparse._SubParsersAction) -> None:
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
    _add_model_options(parser)
    parser.set_defaults(run=_predict)


def _exit_if_any_failed(reasons: Collection[str]) -> None:
    if reasons:
        sys.exit("\n".join(f"ocnn: error: {printable(why)}" for why in reasons))


def _predict(args: argparse.Namespace) -> None:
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
        **_model_options(args),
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
    _exit_if_any_failed(report.failed.values())


def _add_export(subparsers: argparse._SubParsersAction) -> None:
    summary = "write a trained model as one ONNX file, which takes points and gives probabilities"
    parser = subparsers.add_parser("export", help=summary, description=summary)
    add = parser.add_argument
    add("checkpoint", metavar="CHECKPOINT", help="a checkpoint, or a run's folder for its best")
    add("-o", "--output", required=True, metavar="FILE", help="the file, such as model.onnx")
    _add_overwrite(parser)
    _add_own_code(parser)
    parser.set_defaults(run=_export)


def _export(args: argparse.Namespace) -> None:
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


def _add_overwrite(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--overwrite", action="store_true", help="also replace edited results and other files"
    )


def _add_file_unit(parser: argparse.ArgumentParser) -> None:
    summary = "the files' unit, as in foot (what each declares)"
    parser.add_argument("--file-unit", metavar="UNIT[,Z]", default="", help=summary)


def _add_task_type(parser: argparse.ArgumentParser) -> None:
    summary = "the run's own subclass of a task, as in tasks.py:MyTask"
    parser.add_argument("--task-type", metavar="PATH:NAME", help=summary)


def _add_own_code(parser: argparse.ArgumentParser) -> None:
    summary = "the run's own network, as in nets.py:MyNet"
    parser.add_argument("--network", metavar="PATH:NAME", help=summary)
    _add_task_type(parser)


def _add_model_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--keep",
        nargs="+",
        action="extend",
        metavar="LABEL",
        help="leave points with these labels as they are, and out of the input, as in 6,9",
    )
    add("--relabel-all", action="store_true", help="also label noise and classes the model lacks")
    add("--allow-unlike", action="store_true", help="also take files unlike those of training")
    _add_file_unit(parser)
    add("--model-unit", metavar="UNIT", help="the unit of training, if the model records none")
    add("--no-neighbours", action="store_true", help="label each file without those it adjoins")
    add("--votes", type=int, default=1, metavar="N", help="average N augmented views (1)")
    add("--device", default="auto", help="auto, cpu, cuda or cuda:N (auto)")
    add("--max-points", type=int, metavar="N", help="most points on the GPU (as in training)")
    add("--eager", action="store_true", help="do not run the network as CUDA graphs")
    add("--deterministic", action="store_true", help="repeat results bit for bit on a GPU too")
    _add_overwrite(parser)
    _add_own_code(parser)


def _model_options(args: argparse.Namespace) -> dict[str, Any]:
    return {
        "keep": args.keep or (),
        "relabel_all": args.relabel_all,
        "allow_unlike": args.allow_unlike,
        "file_unit": args.file_unit,
        "model_unit": args.model_unit,
        "overwrite": args.overwrite,
        "neighbours": not args.no_neighbours,
        "votes": args.votes,
        "device": args.device,
        "max_points": args.max_points,
        "cuda_graphs": False if args.eager else None,
        "deterministic": args.deterministic or None,
        "distributed": True,
        "task_type": args.task_type,
        "network": args.network,
    }
