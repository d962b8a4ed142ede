"""The options that several commands share."""

import argparse
from typing import Any


def add_overwrite(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--overwrite", action="store_true", help="also replace edited results and other files"
    )


def add_file_unit(parser: argparse.ArgumentParser) -> None:
    summary = "the files' unit, as in foot (what each declares)"
    parser.add_argument("--file-unit", metavar="UNIT[,Z]", default="", help=summary)


def add_task_type(parser: argparse.ArgumentParser) -> None:
    summary = "the run's own subclass of a task, as in tasks.py:MyTask"
    parser.add_argument("--task-type", metavar="PATH:NAME", help=summary)


def add_own_code(parser: argparse.ArgumentParser) -> None:
    summary = "the run's own network, as in nets.py:MyNet"
    parser.add_argument("--network", metavar="PATH:NAME", help=summary)
    add_task_type(parser)


def add_model_options(parser: argparse.ArgumentParser) -> None:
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
    add_file_unit(parser)
    add("--model-unit", metavar="UNIT", help="the unit of training, if the model records none")
    add("--no-neighbours", action="store_true", help="label each file without those it adjoins")
    add("--votes", type=int, default=1, metavar="N", help="average N augmented views (1)")
    add("--device", default="auto", help="auto, cpu, cuda or cuda:N (auto)")
    add("--max-points", type=int, metavar="N", help="most points on the GPU (as in training)")
    add("--eager", action="store_true", help="do not run the network as CUDA graphs")
    add("--deterministic", action="store_true", help="repeat results bit for bit on a GPU too")
    add_overwrite(parser)
    add_own_code(parser)


def model_options(args: argparse.Namespace) -> dict[str, Any]:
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
