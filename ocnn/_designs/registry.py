"""The designs that there are, and their launchers. A design that fails costs only time."""

import dataclasses
import functools
import logging
import traceback
from collections.abc import Iterable

import torch

from ocnn._designs.design import Config, Design, Launcher
from ocnn._designs.plain.design import Plain
from ocnn._designs.ring.design import Ring
from ocnn._operands import Problem
from ocnn._runtime import Gpu, Kernel, load_all

Designs = tuple[Design, ...]

PLAIN = Plain()
DESIGNS: Designs = PLAIN, Ring()

_log = logging.getLogger("ocnn.designs")


def design_named(name: str) -> Design:
    for design in DESIGNS:
        if design.name == name:
            return design
    known = ", ".join(design.name for design in DESIGNS)
    raise ValueError(f"{name!r} is not a valid design (use {known})")


def accepting(problem: Problem, rows: int, gpu: Gpu) -> Designs:
    return tuple(design for design in DESIGNS if design.accepts(problem, rows, gpu))


@dataclasses.dataclass(frozen=True)
class _Unbuilt:
    """Takes the place of a launcher that its design could not make."""

    error: Exception
    kernels: tuple[Kernel, ...] = ()


@functools.cache
def launcher_for(
    problem: Problem, config: Config, gpu: Gpu, norm_dtype: torch.dtype | None = None
) -> Launcher:
    """The config's launcher. It may be called only if `load_launchers` finds no fault with it."""
    try:
        return design_named(config.design).launcher(problem, config, gpu, norm_dtype)
    except Exception:
        # The error itself would keep its callers' frames alive, and their tensors with them.
        return _Unbuilt(RuntimeError(traceback.format_exc()))


def load_launchers(
    launchers: Iterable[Launcher], device: torch.device
) -> dict[Launcher, BaseException]:
    """Compiles and loads the launchers' kernels in parallel.

    Returns the error of each launcher that cannot run.
    """
    launchers = list(launchers)
    errors = load_all((kernel for one in launchers for kernel in one.kernels), device)
    failed = {one: errors[k] for one in launchers for k in one.kernels if k in errors}
    failed |= {one: one.error for one in launchers if isinstance(one, _Unbuilt)}
    for error in failed.values():
        _log.info("A launcher cannot run, and is passed over.", exc_info=error)
    return failed
