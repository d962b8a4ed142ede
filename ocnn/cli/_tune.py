"""`ocnn tune`: the full search, for a stock model or a list of shapes."""

import argparse
import os
from collections.abc import Iterator
from pathlib import Path

import torch

from ocnn import _runtime, models
from ocnn.nn._ops import ConvCall
from ocnn.nn.kernels import config
from ocnn.nn.kernels._core import PRECISION_DTYPES
from ocnn.octree._core import row_count
from ocnn.tuning import Shape, format_table
from ocnn.tuning._search import (
    calls_of_model,
    calls_of_shapes,
    check_gpu,
    surface_octree,
    tune_calls,
)


def register(subparsers: argparse._SubParsersAction) -> None:
    parser = subparsers.add_parser(
        "tune",
        help="search for the fastest kernel configs on this GPU",
        description="Times every candidate config on generated surfaces, checks each winner and "
        "saves it in the cache. Run it again to continue. For a model of your own, call "
        "ocnn.tuning.tune_model.",
    )
    add = parser.add_argument
    add("shapes", nargs="*", type=_parse_shape, metavar="IN:OUT:ROWS[:KERNEL[:STRIDE]]")
    add("--model", choices=("unet", "resnet"), help="default: unet, unless shapes are given")
    add("--rows", nargs="+", type=int, default=[300_000], help="the model's non-empty leaves")
    add("--in-channels", type=int, default=4, help="of the model (default: 4)")
    add("--all-nodes", action="store_true", help="the model has nempty=False")
    add("--precision", nargs="+", choices=PRECISION_DTYPES, default=["bfloat16"])
    add("--budget", type=float, metavar="SECONDS", help="start no search after this long")
    add("--device", default="cuda")
    add("--presets", type=Path, metavar="FILE", help="also write the winners as a preset file")
    parser.set_defaults(run=_run)


def _parse_shape(text: str) -> Shape:
    try:
        c_in, c_out, rows, *rest = text.split(":")
        kernel, stride = [*rest, *("3", "1")[len(rest) :]]
        return Shape(int(c_in), int(c_out), int(rows), kernel, int(stride))
    except ValueError as error:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a shape such as 32:64:100000 or 32:64:100000:2:2 ({error})"
        ) from error


def _run(args: argparse.Namespace) -> None:
    check_gpu(args.device)
    if min(args.rows) < 1:
        raise ValueError(f"--rows must be positive, not {min(args.rows)}.")
    processes = max(1, min(16, (os.cpu_count() or 1) - 2))
    # TF32 is a global setting, so each precision is a search of its own, with an equal budget.
    budget = None if args.budget is None else args.budget / len(args.precision)
    for precision in args.precision:
        config.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
        calls = list(_calls(args, PRECISION_DTYPES[precision]))
        print(format_table(tune_calls(calls, budget, True, processes, args.presets)), flush=True)
    if _runtime.flag("OCNN_AUTOSAVE_AUTOTUNE"):
        print(f"The cache is {_runtime.cache_path()}")
    else:
        print("Nothing was saved in the cache, because OCNN_AUTOSAVE_AUTOTUNE is 0.")


def _calls(args: argparse.Namespace, dtype: torch.dtype) -> Iterator[ConvCall]:
    yield from calls_of_shapes(args.shapes, dtype, args.device)
    if args.shapes and not args.model:
        return
    nempty = not args.all_nodes
    model: torch.nn.Module
    if args.model == "resnet":
        model = models.ResNet(args.in_channels, 2, resblock_num=2, stages=4, nempty=nempty)
    else:
        model = models.UNet(args.in_channels, 2, nempty=nempty)
    model.to(args.device, dtype).eval()
    for rows in args.rows:
        octree = surface_octree(rows, args.device)
        shape = row_count(octree, octree.depth, nempty), args.in_channels
        data = torch.zeros(shape, dtype=dtype, device=args.device)
        yield from calls_of_model(model, data, octree, octree.depth)
