"""The configs worth trying for a problem on a GPU. Pure functions of the files in presets/."""

import dataclasses
import functools
import itertools
import math
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ocnn import _runtime
from ocnn._designs import PLAIN, Config, Design, Designs, design_named
from ocnn._operands import OPS, Problem
from ocnn._runtime import Gpu

_FORMAT = 1
_SHIPPED = Path(__file__).parent / "presets" / "candidates"
_PRECISION_CLASSES = ("half", "tf32", "float32")
_LIMITS = {"min_channels": 0, "max_channels": math.inf, "min_taps": 0, "max_taps": math.inf}


@dataclasses.dataclass(frozen=True)
class _Rule:
    """One [[rule]] of a file. `quick` and `full` hold changes to the default, ranges expanded."""

    design: Design
    devices: list[str]
    ops: list[str]
    precisions: list[str]
    sets: dict[str, list[dict[str, Any]]]
    min_channels: float
    max_channels: float
    min_taps: float
    max_taps: float

    def covers(self, problem: Problem) -> bool:
        return (
            problem.op in self.ops
            and problem.precision_class in self.precisions
            and self.min_channels**2 <= problem.c_in * problem.c_out <= self.max_channels**2
            and self.min_taps <= problem.taps <= self.max_taps
        )


def device_names(gpu: Gpu) -> tuple[str, ...]:
    """The names that match a GPU in the data files, most specific first."""
    return gpu.name, gpu.architecture, gpu.vendor, "default"


def default_config(problem: Problem, gpu: Gpu, designs: Designs = (PLAIN,)) -> Config:
    """The config that is used without tuning: that of the first rule for one of `designs`."""
    for rule in _covering(problem, gpu, _own_rules(), _shipped_rules()):
        if (design := rule.design) in designs and "default" in rule.sets:
            config = design.fit(design.config_type(**rule.sets["default"][0]), problem, gpu)
            if design is PLAIN or design.is_feasible(config, problem, gpu):
                return config
    return smallest_config(problem, gpu)


def list_candidates(
    problem: Problem, gpu: Gpu, search: str, designs: Designs = (PLAIN,)
) -> list[Config]:
    """Each design's feasible configs: its default, its "quick" set, and its "full" one if asked."""
    names = ("quick", "full") if search == "full" else ("quick",)
    own = _covering(problem, gpu, _own_rules())
    # A user who lists the plain candidates gets no design that their file does not name.
    if any(rule.design is PLAIN and name in rule.sets for rule in own for name in names):
        designs = tuple(one for one in designs if any(rule.design is one for rule in own))
    rules, found = own + _covering(problem, gpu, _shipped_rules()), []
    for design in designs:
        # Going backwards leaves each set as the first rule that has it gives it.
        sets = {k: v for rule in rules[::-1] if rule.design is design for k, v in rule.sets.items()}
        default = sets.get("default", [{}])[0]
        for change in (change for name in ("default", *names) for change in sets.get(name, [])):
            config = design.fit(design.config_type(**default | change), problem, gpu)
            if design.is_feasible(config, problem, gpu):
                found.append(config)
    return list(dict.fromkeys(found))


def smallest_config(problem: Problem, gpu: Gpu) -> Config:
    """The fallback if no other config runs."""
    return PLAIN.fit(PLAIN.config_type(), problem, gpu)


def _covering(problem: Problem, gpu: Gpu, *sources: list[_Rule]) -> list[_Rule]:
    """The rules that apply, by source and then from the most specific device."""
    places = itertools.product(sources, device_names(gpu))
    return [r for rules, name in places for r in rules if name in r.devices and r.covers(problem)]


def _own_rules() -> list[_Rule]:
    return _read(path) if (path := _runtime.candidates_path()) else []


@functools.cache
def _shipped_rules() -> list[_Rule]:
    return [rule for path in sorted(_SHIPPED.glob("*.toml")) for rule in _read(path)]


@functools.cache
def _read(path: Path) -> list[_Rule]:
    try:
        content = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        _check_names(content, ("format", "devices", "rule"), "key")
        if content.get("format") != _FORMAT:
            raise ValueError(f"it must start with format = {_FORMAT}")
        devices = _as_list(content.get("devices", "default"))
        return [_parse_rule(rule, devices) for rule in _as_list(content.get("rule", []))]
    except (OSError, TypeError, ValueError) as error:
        raise ValueError(
            f"Cannot use the tuning candidates in {path}: {error}. "
            "Correct the file, or unset OCNN_AUTOTUNE_CANDIDATES."
        ) from error


def _parse_rule(rule: dict[str, Any], devices: list[str]) -> _Rule:
    _check_names(rule, ("design", "ops", "precisions", *_LIMITS, "default", "quick", "full"), "key")
    design = design_named(rule.get("design", PLAIN.name))
    ops = _as_list(rule.get("ops", list(OPS)))
    precisions = _as_list(rule.get("precisions", list(_PRECISION_CLASSES)))
    _check_names(ops, OPS, "op")
    _check_names(precisions, _PRECISION_CLASSES, "precision")
    sets: dict[str, list[dict[str, Any]]] = {
        name: [change for entry in _as_list(rule[name]) for change in _expand(entry, design)]
        for name in ("default", "quick", "full")
        if name in rule
    }
    if len(sets.get("default", [{}])) != 1:
        raise ValueError("a default must be one config, without lists or ranges")
    limits = {name: float(rule.get(name, unlimited)) for name, unlimited in _LIMITS.items()}
    return _Rule(design, devices, ops, precisions, sets, **limits)


def _expand(entry: dict[str, Any], design: Design) -> Iterator[dict[str, Any]]:
    """Every combination of the fields' values, each a value, a list or { min, max }."""
    if not isinstance(entry, dict):
        raise ValueError(f"{entry!r} is not a table of config fields")
    _check_names(entry, tuple(design.config_type.allowed), "config field")
    choices = []
    for name, values in entry.items():
        if isinstance(values, dict):
            _check_names(values, ("min", "max"), "end of a range")
            allowed = design.config_type.allowed[name]
            low, high = values.get("min", allowed[0]), values.get("max", allowed[-1])
            values = [value for value in allowed if low <= value <= high]
        if values == []:
            raise ValueError(f"{name} has no valid value in {entry[name]}")
        choices.append(_as_list(values))
    for combination in itertools.product(*choices):
        change = dict(zip(entry, combination, strict=True))
        design.config_type(**change)  # Validate now, so that the error can name the file.
        yield change


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _check_names(names: Any, known: tuple[str, ...], kind: str) -> None:
    for name in names:
        if name not in known:
            raise ValueError(f"{name!r} is not a valid {kind} (use {', '.join(known)})")
