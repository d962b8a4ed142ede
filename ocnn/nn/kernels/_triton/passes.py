"""Two passes over a matrix, the second of which needs the result of the whole first one.

A small matrix takes less time than a launch does, so there one launch runs both. Programs draw
tickets as they start: the first half do the first pass, and the others wait for them. A program
thus waits only for programs that are already running, whatever else is on the GPU.
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ocnn._launch import Types, eager_stream, specialize

FIRST, SECOND, BOTH = (tl.constexpr(number) for number in range(3))

# About 15 microseconds a pass on an H200.
_MAX_ELEMENTS_FOR_ONE_LAUNCH = 12 * 10**6


@triton.jit
def take_turn(counters_ptr: tl.tensor, PASSES: tl.constexpr) -> tuple[tl.tensor, ...]:
    """(this program's number in its pass, the programs of a pass, whether it is the second).

    The counters are the tickets drawn and the turns passed. They are zero between launches.
    """
    if PASSES == BOTH:
        programs = tl.num_programs(0) // 2
        ticket = tl.atomic_add(counters_ptr, 1, sem="relaxed")
        if ticket >= programs:
            while tl.atomic_add(counters_ptr + 1, 0, sem="acquire") < programs:
                pass
            tl.debug_barrier()
            if tl.atomic_add(counters_ptr + 1, 1, sem="relaxed") == 2 * programs - 1:
                tl.atomic_xchg(counters_ptr, 0, sem="relaxed")
                tl.atomic_xchg(counters_ptr + 1, 0, sem="relaxed")
        return ticket % programs, programs, ticket >= programs
    else:
        return tl.program_id(0), tl.num_programs(0), tl.full((), PASSES == SECOND, tl.int1)


@triton.jit
def end_first_pass(counters_ptr: tl.tensor, PASSES: tl.constexpr) -> None:
    if PASSES == BOTH:
        tl.debug_barrier()
        tl.atomic_add(counters_ptr + 1, 1, sem="release")


class TwoPasses:
    """Launches a kernel whose first parameter is the counters, and that has a constant PASSES."""

    def __init__(self, function: Any, types: Types, **settings: Any) -> None:
        self.kernels = tuple(
            specialize(function, (torch.int32, *types), PASSES=passes.value, **settings)
            for passes in (FIRST, SECOND, BOTH)
        )

    def __call__(self, programs: int, elements: int, *args: Any) -> None:
        first, second, both = self.kernels
        # A captured launch may be replayed on any stream, and costs the host nothing.
        if elements <= _MAX_ELEMENTS_FOR_ONE_LAUNCH and (stream := eager_stream(args[0])):
            both(2 * programs, _counters(*stream), *args)
        else:
            first(programs, args[0], *args)
            second(programs, args[0], *args)


@functools.cache
def _counters(device: int, stream: int) -> Tensor:
    """The launches of one stream do not overlap, and so can share them."""
    return torch.zeros(2, dtype=torch.int32, device="cpu" if device < 0 else device)
