"""Two passes over a matrix, the second of which needs the result of the whole first one.

A pass over a small matrix takes less time than launching it, so one launch then runs both passes.
Each program draws a ticket from an atomic counter when it starts. The first half of the tickets run
the first pass, and the others wait for it to end. A program therefore waits only for programs that
are already running, so it cannot deadlock, whatever else is on the GPU.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from ocnn._runtime import Types, ceil_div, specialize, zeroed_counters

FIRST, SECOND, BOTH = (tl.constexpr(number) for number in range(3))
OWN_COUNTERS = tl.constexpr(2)

# A pass over this many elements takes about 15 microseconds on an H200.
_MAX_ELEMENTS_FOR_ONE_LAUNCH = 12 * 10**6


@triton.jit
def begin_pass(counters_ptr: tl.tensor, PASSES: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Assigns this program to a pass. A program of the second pass waits for the first to end.

    Returns the program's index within its pass, the number of programs in a pass, and whether it
    belongs to the second pass.

    Counter 0 counts the tickets drawn. Counter 1 counts the programs that have ended the first
    pass, and then also those that have stopped waiting. The last of these resets both to zero for
    the next launch.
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
    """Runs both passes of a kernel, in one launch or in two.

    The kernel takes the counters as its first parameter, and has a constant PASSES. It may ask for
    `own_counters` more, which start at index OWN_COUNTERS and which it must leave at zero.
    """

    def __init__(self, function: Any, types: Types, own_counters: int = 0, **settings: Any) -> None:
        self.kernels = tuple(
            specialize(function, (torch.int32, *types), PASSES=passes.value, **settings)
            for passes in (FIRST, SECOND, BOTH)
        )
        # Rounded up, so that nearly all kernels share one buffer.
        self._counters = ceil_div(OWN_COUNTERS.value + own_counters, 256) * 256

    def second_only(self, programs: int, *args: Any) -> None:
        self.kernels[1](programs, args[0], *args)  # Alone, it reads no counter.

    def __call__(self, programs: tuple[int, int], elements: int, *args: Any) -> None:
        """`programs` are those of each pass. In one launch, both have as many as the first."""
        first, second, both = self.kernels
        counters, is_captured = zeroed_counters(args[0], self._counters)
        # A captured launch costs no host time, so two launches lose nothing there.
        if elements <= _MAX_ELEMENTS_FOR_ONE_LAUNCH and not is_captured:
            both(2 * programs[0], counters, *args)
        else:
            first(programs[0], counters, *args)
            second(programs[1], counters, *args)
