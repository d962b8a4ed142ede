"""`ocnn info`: what a bug report or a puzzled user needs to know."""

import argparse
import importlib
import platform
from collections.abc import Iterator
from typing import Any

import torch

from ocnn import _runtime
from ocnn._support import printable
from ocnn._tuner import Result, read_cache_file
from ocnn._version import __version__


def register(subparsers: argparse._SubParsersAction) -> None:
    summary = "show versions, devices, backends, settings and the tuning cache"
    parser = subparsers.add_parser("info", help=summary, description=summary)
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> None:
    sections = {
        "Versions": _versions(),
        "Devices and their backends": _devices(),
        "Settings": (f"{name} = {value}" for name, value in _runtime.current_settings().items()),
        f"Tuning cache {_runtime.cache_path()}": _cache_contents(),
    }
    for title, lines in sections.items():
        print(printable(title))
        for line in lines:
            print(f"  {printable(line)}")


def _versions() -> Iterator[str]:
    yield f"ocnn {__version__}"
    yield f"python {platform.python_version()}"
    for name in ("torch", "triton", "numpy"):
        try:
            yield f"{name} {importlib.import_module(name).__version__}"
        except ImportError:
            yield f"{name} is not installed"


def _devices() -> Iterator[str]:
    yield f"cpu: {_runtime.describe('cpu')}"
    for index in range(torch.cuda.device_count()):
        device = torch.device("cuda", index)
        gpu = _runtime.gpu_of(device)
        card = f"{gpu.architecture}, {gpu.shared_memory // 1024} KB of shared memory"
        yield f"{device} ({card}): {_runtime.describe(device)}"
    if not torch.cuda.is_available():
        built_for_gpus = torch.version.cuda or torch.version.hip
        yield "no GPU is visible" if built_for_gpus else "this build of torch has no GPU support"


def _cache_contents() -> Iterator[str]:
    try:
        devices = read_cache_file(_runtime.cache_path())["devices"]
    except FileNotFoundError:
        devices = {}
    except (OSError, ValueError) as error:
        yield f"cannot be read: {error}"
        return
    if not devices:
        yield "empty"
    for device, entries in devices.items():
        yield f"{device}: {len(entries)} entries"
        for key, entry in entries.items():
            yield f"  {key}: {_describe_entry(entry)}"


def _describe_entry(entry: Any) -> str:
    result = Result.from_entry(entry)
    if result is None or not isinstance(result.ms, int | float):
        return "outdated or not understood, and kept"
    return f"{result.config}, {result.ms:.3f} ms, {result.search} search"
