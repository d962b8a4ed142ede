"""Times configs on the GPU."""

import contextlib
import functools
import statistics
from collections.abc import Callable, Sequence

import torch

from ocnn._backend import gpu_of
from ocnn.nn.kernels._problem import Config, Job
from ocnn.nn.kernels._triton import launchers

# About 0.5 ms, in which the host queues the whole call, so that the events see only the GPU.
_LEAD_CYCLES = 1_000_000
_SCREENING_REPEATS = 3
_FINALISTS = 4
_FINAL_REPEATS = 9


def is_recording(device: torch.device) -> bool:
    """Whether launches go into a trace or a CUDA graph, where a trial would stay for ever."""
    if torch.jit.is_tracing() or torch.compiler.is_compiling():
        return True
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def gpu_ms(call: Callable[[], object], device: torch.device, repeats: int) -> float:
    """The median time of `call` on the device's current stream, starting from a cold L2 cache."""
    with torch.cuda.device(device):
        cache_size = torch.cuda.get_device_properties(device).L2_cache_size
        flush = torch.empty(2 * cache_size, dtype=torch.uint8, device=device)
        call()  # builds the plans
        spans = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(repeats)]
        for start, end in spans:
            flush.zero_()
            torch.cuda._sleep(_LEAD_CYCLES)
            start.record()
            call()
            end.record()
        end.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in spans)


def rank(job: Job, configs: Sequence[Config]) -> dict[Config, float]:
    """Milliseconds for each config that runs, fastest first.

    A launcher writes only to tensors of its own and draws no random numbers, so trials leave no
    trace. What is timed is the very call that will run, reduction and casts included.
    """
    problem, device = job.problem, job.device
    ready = {config: launchers.launcher_for(problem, config, gpu_of(device)) for config in configs}
    broken = launchers.load(ready.values(), device)

    def measure(chosen: Sequence[Config], repeats: int) -> dict[Config, float]:
        times = {}
        for config in chosen:
            # Mostly out of memory. The caller's own launch reports anything worse.
            with contextlib.suppress(RuntimeError):
                times[config] = gpu_ms(functools.partial(ready[config], *job.args), device, repeats)
        return dict(sorted(times.items(), key=lambda item: item[1]))

    times = measure([c for c in configs if ready[c] not in broken], _SCREENING_REPEATS)
    # The best of many short trials is flattered by luck, so the leaders run again.
    finalists = measure(list(times)[:_FINALISTS], _FINAL_REPEATS)
    return finalists | {config: ms for config, ms in times.items() if config not in finalists}
