"""`ocnn tune`: prepares a machine for a training config, a stock model or a list of shapes."""

import argparse
import functools
from pathlib import Path

import torch

from ocnn import _runtime
from ocnn._operands import PRECISION_DTYPES
from ocnn._ops import ConvCall
from ocnn._tuner import check_savable
from ocnn.tuning import Shape, finish_compiling, format_table
from ocnn.tuning._search import (
    StockModel,
    calls_of,
    check_gpu,
    tune_calls,
    tune_precisions,
)


def register(subparsers: argparse._SubParsersAction) -> None:
    parser = subparsers.add_parser(
        "tune",
        help="find the fastest kernel configs on this GPU, and compile the kernels",
        description="Times every candidate config, checks each winner and saves it in the cache. "
        "Then compiles all that the model needs. Run it again to continue. For a model of your "
        "own, call ocnn.tuning.tune_model and ocnn.tuning.finish_compiling.",
    )
    add = parser.add_argument
    add("shapes", nargs="*", type=_parse_shape, metavar="IN:OUT:ROWS[:KERNEL[:STRIDE]]")
    add("--config", nargs="+", metavar=("FILE", "KEY=VALUE"), help="as for ocnn train")
    add("--model", choices=("unet", "resnet"), help="default: unet, unless shapes are given")
    add("--rows", nargs="+", type=int, default=[300_000], help="the model's non-empty leaves")
    add("--in-channels", type=int, default=4, help="of the model (default: 4)")
    add("--all-nodes", action="store_true", help="the model has nempty=False")
    add("--precision", nargs="+", choices=PRECISION_DTYPES, default=["bfloat16"])
    add(
        "--budget",
        type=float,
        metavar="SECONDS",
        help="start no search after this; 0 only compiles",
    )
    add("--device", default="cuda")
    add("--presets", type=Path, metavar="FILE", help="also write the winners as a preset file")
    parser.set_defaults(run=_run)


def _parse_shape(text: str) -> Shape:
    try:
        c_in, c_out, rows, *rest = text.split(":")
        kernel, stride = [*rest, *("3", "1")[len(rest) :]]
        # In a string each digit is an axis, which would make 11 a kernel of size 1.
        size = int(kernel) if len(kernel) <= 2 else kernel
        return Shape(int(c_in), int(c_out), int(rows), size, int(stride))
    except ValueError as error:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a shape such as 32:64:100000 or 32:64:100000:2:2 ({error})"
        ) from error


def _run(args: argparse.Namespace) -> None:
    if args.config and (args.shapes or args.model):
        raise ValueError("--config names the model itself. Give no shapes and no --model with it.")
    check_gpu(args.device)
    if min(args.rows) < 1:
        raise ValueError(f"--rows must be positive, not {min(args.rows)}.")
    _check_outputs(args)
    (_prepare_for_config if args.config else _prepare_for_precisions)(args)
    finish_compiling()
    if _runtime.flag("OCNN_AUTOSAVE_AUTOTUNE"):
        print(f"The cache is {_runtime.cache_path()}")
    else:
        print("Nothing was saved in the cache, because OCNN_AUTOSAVE_AUTOTUNE is 0.")
    print(f"The compiled kernels are in {_runtime.writable_cache()}")


def _check_outputs(args: argparse.Namespace) -> None:
    """Refuses, before the search has taken its time, a file that could not keep the results."""
    outputs = {"--presets": args.presets}
    if _runtime.flag("OCNN_AUTOSAVE_AUTOTUNE") and args.budget != 0:
        outputs["OCNN_AUTOTUNE_CACHE_PATH"] = _runtime.cache_path()
    for setting, path in outputs.items():
        try:
            if path:
                check_savable(path)
        except (OSError, ValueError) as error:
            raise ValueError(
                f"Cannot save the results in {path}: {error}. Name another file with {setting}."
            ) from error


def _prepare_for_config(args: argparse.Namespace) -> None:
    from ocnn.train import load_config
    from ocnn.train._run import trial_steps

    file, *overrides = args.config
    with trial_steps(load_config(file, overrides), torch.device(args.device)) as steps:
        _search(calls_of(steps), args.budget, args.presets)
        steps()


def _prepare_for_precisions(args: argparse.Namespace) -> None:
    stock = None
    if args.model or not args.shapes:
        stock = StockModel(args.model or "unet", args.in_channels, not args.all_nodes, args.rows)
    budget = None if args.budget is None else args.budget / len(args.precision)
    search = functools.partial(_search, budget=budget, presets=args.presets)
    tune_precisions(args.precision, args.shapes, stock, args.device, search)


def _search(calls: list[ConvCall], budget: float | None, presets: Path | None) -> None:
    print(format_table(tune_calls(calls, budget, True, presets)), flush=True)
