"""What programs and shell scripts can rely on: names, signatures, flags and settings."""

import argparse
import contextlib
import dataclasses
import enum
import importlib
import inspect
import os
import re
import runpy
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import torch

import ocnn
import ocnn.cli
from tools.compare_with_2x.signatures import Signature, members, signature_at

_ROOT = Path(ocnn.__file__).parents[1]
_PROJECTS = _ROOT / "projects"
# The manual shows these too, though they are in no `__all__`, or are plain values of a class.
_ALSO_DOCUMENTED = (
    "ocnn.nn.kernels.config:allow_tf32",
    "ocnn.nn.octree_conv:DISABLE_TRITON",
    "ocnn.nn.octree_conv:octree_conv",
    "ocnn.nn.octree_conv:octree_deconv",
    "ocnn.nn.octree_conv_t:octree_conv_triton",
    "ocnn.nn.octree_dwconv:octree_dwconv",
    "ocnn.train:Task.ranked_by",
    "ocnn.train:Task.schema",
)
# For each variable, a value other than its default.
_CHANGED_SETTINGS = {
    "OCNN_AUTOTUNE": "full",
    "OCNN_AUTOTUNE_CACHE_PATH": "~/results.json",
    "OCNN_AUTOTUNE_CANDIDATES": "~/candidates.toml",
    "OCNN_DISABLE_TRITON": "yes",
    "OCNN_ALLOW_TF32": "off",
    "OCNN_AUTOSAVE_AUTOTUNE": "0",
    "TRITON_PRINT_AUTOTUNING": "true",
    "TRITON_INTERPRET": "1",
}


def describe() -> dict[str, Any]:
    """The whole interface, as plain data."""
    modules = list(public_modules())
    scripts = [p.name for p in sorted(_PROJECTS.glob("*.py")) if "__main__" in p.read_text("utf-8")]
    commands = ocnn_commands()
    for script in scripts:
        commands |= script_commands(script)
    return {
        "versions": {"ocnn": ocnn.__version__, "torch": torch.__version__},
        "modules": {module.__name__: list(getattr(module, "__all__", [])) for module in modules},
        "signatures": {path: signature_at(path) for path in _documented_paths(modules)},
        "operators": {name: operator_signature(name) for name in sorted(torch.ops.ocnn)},
        "commands": commands,
        "environments": {
            name: {"given": given, "in force": settings_under(given)}
            for name, given in (("default", {}), ("changed", _CHANGED_SETTINGS))
        },
        "config": config_defaults(),
    }


def public_modules() -> Iterator[ModuleType]:
    """Imports each module of the package that has no underscore before any part of its path."""
    for file in sorted((_ROOT / "ocnn").rglob("*.py")):
        parts = [p for p in file.relative_to(_ROOT).with_suffix("").parts if p != "__init__"]
        if not any(part.startswith("_") for part in parts):
            yield importlib.import_module(".".join(parts))


def _documented_paths(modules: list[ModuleType]) -> list[str]:
    """Each name in an `__all__`, and the methods, properties and enum values of those classes."""
    paths = set(_ALSO_DOCUMENTED)
    for module in modules:
        for name in getattr(module, "__all__", []):
            value, path = getattr(module, name), f"{module.__name__}:{name}"
            paths.add(path)
            if inspect.isclass(value):
                # The members are listed once: where the class is defined, if that module is public.
                if any(value.__module__ == public.__name__ for public in modules):
                    path = f"{value.__module__}:{value.__name__}"
                paths |= {path, *(f"{path}.{member}" for member in _documented_members(value))}
    return sorted(paths)


def _documented_members(cls: type) -> Iterator[str]:
    for name in members(cls):
        member = inspect.getattr_static(cls, name)
        if hasattr(member, "__get__") or isinstance(member, enum.Enum):
            yield name


def operator_signature(name: str) -> Signature:
    """The parameters of `ocnn::name`, which exported programs call, with types for kinds."""
    return [
        (p.name, str(p.type), repr(p.default_value) if p.has_default_value() else None)
        for p in getattr(torch.ops.ocnn, name).default._schema.arguments
    ]


def ocnn_commands() -> dict[str, dict[str, Any]]:
    """The arguments of `ocnn` and of each of its subcommands."""
    return _commands("ocnn", _parser_of(partial(ocnn.cli.main, [])))


def script_commands(script: str) -> dict[str, dict[str, Any]]:
    """The arguments of a script in projects/."""
    return _commands(script, _parser_of(partial(_run_script, script, "__main__")))


def _run_script(script: str, name: str) -> dict[str, Any]:
    with mock.patch.object(sys, "path", [str(_PROJECTS), *sys.path]):
        return runpy.run_path(str(_PROJECTS / script), run_name=name)


def _parser_of(program: Callable[[], object]) -> argparse.ArgumentParser:
    """Runs a program up to the point where it parses its command line."""
    stop = mock.patch.object(
        argparse.ArgumentParser, "parse_known_args", autospec=True, side_effect=SystemExit
    )
    with stop as parse, contextlib.suppress(SystemExit):
        program()
    return parse.call_args.args[0]


def _commands(name: str, parser: argparse.ArgumentParser) -> dict[str, dict[str, Any]]:
    """Options are keyed by each of their spellings, and positional arguments by their place."""
    commands: dict[str, dict[str, Any]] = {name: {}}
    positional = [action for action in parser._actions if not action.option_strings]
    for action in parser._actions:
        for key in action.option_strings or [f"argument {positional.index(action) + 1}"]:
            commands[name][key] = {
                "nargs": action.nargs,
                "default": str(action.default),
                # Python versions disagree on `required` for a positional argument with nargs="*".
                "required": action.required and action.nargs != "*",
                "choices": action.choices and list(action.choices),
            }
        if isinstance(action, argparse._SubParsersAction):
            for subcommand, subparser in action.choices.items():
                commands |= _commands(f"{name} {subcommand}", subparser)
    return commands


def settings_under(variables: dict[str, str]) -> dict[str, str]:
    """The settings that `python -m ocnn info` shows when only these variables are set."""
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("OCNN_", "TRITON_", "XDG_"))}
    with tempfile.TemporaryDirectory() as home:
        kept |= {"HOME": home, "CUDA_VISIBLE_DEVICES": ""}
        kept["PYTHONPATH"] = os.pathsep.join([str(_ROOT), *sys.path])
        command = [sys.executable, "-m", "ocnn", "info"]
        text = subprocess.check_output(command, cwd=home, env=kept | variables, text=True)
    return dict(re.findall(r"^ +([A-Z\d_]+) = (.*)$", text.replace(home, "~"), re.MULTILINE))


def config_defaults() -> dict[str, Any]:
    """The default of each key of a training config, and of those that shape completion adds."""
    from ocnn.train import Config

    common = flatten(dataclasses.asdict(Config()))
    completion = _run_script("completion.py", "completion")["Completion"].schema()
    added = flatten(dataclasses.asdict(completion)).items()
    return common | {f"completion.py {key}": value for key, value in added if key not in common}


def flatten(config: dict[str, Any]) -> dict[str, Any]:
    """{'train': {'epochs': 5}} becomes {'train.epochs': 5}."""
    flat: dict[str, Any] = {}
    for name, value in config.items():
        is_section = isinstance(value, dict)
        flat |= {f"{name}.{key}": value[key] for key in value} if is_section else {name: value}
    return flat
