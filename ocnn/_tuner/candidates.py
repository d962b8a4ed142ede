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
from ocnn._operands import ALLOWED_VALUES, BLOCK_WIDTHS, OPS, Config, Problem
from ocnn._runtime import Gpu

_FORMAT = 1
_SHIPPED = Path(__file__).parent / "presets" / "candidates"
_PRECISION_CLASSES = ("half", "tf32", "float32")
# With more accumulators, a thread spills registers, which costs more than a larger tile gains.
_MAX_ACCUMULATORS_PER_THREAD = 192


@dataclasses.dataclass(frozen=True)
class _Rule:
    """One [[rule]] of a file. `quick` and `full` hold changes to the default, ranges expanded."""

    devices: list[str]
    ops: list[str]
    precisions: list[str]
    max_channels: float
    max_taps: float
    sets: dict[str, list[dict[str, Any]]]

    def covers(self, problem: Problem) -> bool:
        return (
            problem.op in self.ops
            and problem.precision_class in self.precisions
            and problem.c_in * problem.c_out <= self.max_channels**2
            and problem.taps <= self.max_taps
        )


def device_names(gpu: Gpu) -> tuple[str, ...]:
    """The names that match a GPU in the data files, most specific first."""
    return gpu.name, gpu.architecture, gpu.vendor, "default"


def default_config(problem: Problem, gpu: Gpu) -> Config:
    """The config that is used without tuning."""
    return _fit(Config(**_first_set(problem, gpu, "default")[0]), problem, gpu)


def list_candidates(problem: Problem, gpu: Gpu, search: str) -> list[Config]:
    """The feasible configs: the default, the "quick" set, and for a "full" search that set."""
    default = _first_set(problem, gpu, "default")[0]
    changes = [{}, *_first_set(problem, gpu, "quick")]
    if search == "full":
        changes += _first_set(problem, gpu, "full")
    fitted = dict.fromkeys(_fit(Config(**default | change), problem, gpu) for change in changes)
    return [config for config in fitted if is_feasible(config, problem, gpu)]


def smallest_config(problem: Problem, gpu: Gpu) -> Config:
    """The fallback if no other config runs. It needs at most 8 KB of shared memory."""
    return _fit(Config(), problem, gpu)


def is_feasible(config: Config, problem: Problem, gpu: Gpu) -> bool:
    """Whether the kernel supports this config and it is likely to fit. Only compiling can tell."""
    if config.variant != "plain" and (problem.op, problem.precision) != ("weight_grad", "tf32"):
        return False
    if gpu.vendor != "amd" and config.vendor_options:
        return False
    if problem.op.startswith("depthwise"):
        return config.block_out.bit_count() == 1
    return (
        _accumulators(config, problem)
        <= _MAX_ACCUMULATORS_PER_THREAD * config.warps * gpu.warp_size
        and _shared_memory(config, problem, gpu) <= gpu.shared_memory
    )


def _accumulators(config: Config, problem: Problem) -> int:
    height = config.block_in if problem.op == "weight_grad" else config.block_rows
    return height * config.block_out


def _shared_memory(config: Config, problem: Problem, gpu: Gpu) -> int:
    """Bytes in the operands' buffers, a close lower bound of what Triton allocates."""
    if problem.op == "weight_grad":
        elements = config.block_rows * (config.block_in + config.block_out)
        buffers = max(1, config.stages - 1)
    else:
        elements = config.block_in * (config.block_rows + config.block_out)
        buffers = max(1, (config.stages - 1) // (2 if problem.has_table else 1))
    # Asynchronous matrix units hold one more buffer.
    asynchronous = gpu.architecture in ("sm_90", "sm_100") and problem.precision != "float32"
    buffers += asynchronous and config.warps % 4 == 0 and config.stages > 2
    return buffers * elements * (2 if config.variant == "scaled_half" else problem.dtype.itemsize)


def _fit(config: Config, problem: Problem, gpu: Gpu) -> Config:
    """Shrinks the blocks, which the files give as upper limits, to cover the channels closely."""
    if problem.op.startswith("depthwise"):
        block_out = min(1 << config.block_out.bit_length() - 1, _power_of_two(problem.c_out))
        return dataclasses.replace(config, block_in=16, block_out=block_out)

    blocks = math.ceil(problem.c_out / config.block_out)
    block_out = next(width for width in BLOCK_WIDTHS if width * blocks >= problem.c_out)
    block_in = min(config.block_in, _power_of_two(problem.c_in))
    # Halve `block_in` while it would add much padding. A weight gradient keeps it, because it
    # gathers its other operand again for each block, which costs more than the padding.
    while (
        problem.op != "weight_grad"
        and block_in > 32
        and -problem.c_in % block_in * 8 > problem.c_in
        and -problem.c_in % block_in >= 32
    ):
        block_in //= 2
    # The files' stage counts use half of the stages to prefetch indices. A 1x1x1 convolution has no
    # indices.
    halved = not problem.has_table and problem.op != "weight_grad"
    stages = (config.stages + 1) // 2 if halved else config.stages
    return dataclasses.replace(config, block_in=block_in, block_out=block_out, stages=stages)


def _power_of_two(channels: int) -> int:
    return max(16, 1 << (channels - 1).bit_length())


def _first_set(problem: Problem, gpu: Gpu, name: str) -> list[dict[str, Any]]:
    """The set `name` of the first matching rule, in the user's file and then the shipped ones."""
    own = _runtime.candidates_path()
    for rules in (_read(own) if own else [], _shipped_rules()):
        for device in device_names(gpu):
            for rule in rules:
                if device in rule.devices and name in rule.sets and rule.covers(problem):
                    return rule.sets[name]
    return []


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
    limits = ("max_channels", "max_taps")
    _check_names(rule, ("ops", "precisions", *limits, "default", "quick", "full"), "key")
    ops = _as_list(rule.get("ops", list(OPS)))
    precisions = _as_list(rule.get("precisions", list(_PRECISION_CLASSES)))
    _check_names(ops, OPS, "op")
    _check_names(precisions, _PRECISION_CLASSES, "precision")
    sets: dict[str, list[dict[str, Any]]] = {
        name: [change for entry in _as_list(rule[name]) for change in _expand(entry)]
        for name in ("default", "quick", "full")
        if name in rule
    }
    if len(sets.get("default", [{}])) != 1:
        raise ValueError("a default must be one config, without lists or ranges")
    max_channels, max_taps = (float(rule.get(name, math.inf)) for name in limits)
    return _Rule(devices, ops, precisions, max_channels, max_taps, sets)


def _expand(entry: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Every combination of the fields' values, each a value, a list or { min, max }."""
    if not isinstance(entry, dict):
        raise ValueError(f"{entry!r} is not a table of config fields")
    _check_names(entry, tuple(ALLOWED_VALUES), "config field")
    choices = []
    for name, values in entry.items():
        if isinstance(values, dict):
            _check_names(values, ("min", "max"), "end of a range")
            allowed = ALLOWED_VALUES[name]
            low, high = values.get("min", allowed[0]), values.get("max", allowed[-1])
            values = [value for value in allowed if low <= value <= high]
        if values == []:
            raise ValueError(f"{name} has no valid value in {entry[name]}")
        choices.append(_as_list(values))
    for combination in itertools.product(*choices):
        change = dict(zip(entry, combination, strict=True))
        Config(**change)  # Validate now, so that the error can name the file.
        yield change


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _check_names(names: Any, known: tuple[str, ...], kind: str) -> None:
    for name in names:
        if name not in known:
            raise ValueError(f"{name!r} is not a valid {kind} (use {', '.join(known)})")
