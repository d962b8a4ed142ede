"""Times configs on the GPU."""

import contextlib
import functools
import statistics
import warnings
from collections.abc import Callable, Iterable

import torch

from ocnn._backend import flag, gpu_of
from ocnn.nn.kernels._candidates import candidates, default_config
from ocnn.nn.kernels._problem import Config, Job
from ocnn.nn.kernels._results import Result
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


def search(
    job: Job, mode: str, is_right: Callable[[torch.Tensor], bool] | None = None
) -> Result | None:
    """The fastest of the "quick" or "full" candidates, or None if none of them runs.

    A launcher writes only to tensors of its own and draws no random numbers, so trials leave no
    trace. What is timed is the very call that will run, reduction and casts included.
    """
    problem, device, gpu = job.problem, job.device, gpu_of(job.device)
    ready = {c: launchers.launcher_for(problem, c, gpu) for c in candidates(problem, gpu, mode)}
    broken = launchers.load(ready.values(), device)

    def measure(configs: Iterable[Config], repeats: int) -> dict[Config, float]:
        times = {}
        for config in configs:
            # Mostly out of memory. The caller's own launch reports anything worse.
            with contextlib.suppress(RuntimeError):
                times[config] = gpu_ms(functools.partial(ready[config], *job.args), device, repeats)
        return dict(sorted(times.items(), key=lambda item: item[1]))

    screened = measure((c for c in ready if ready[c] not in broken), _SCREENING_REPEATS)
    # The best of many short trials is flattered by luck, so the leaders run again.
    default = default_config(problem, gpu)
    leaders = [c for i, c in enumerate(screened) if i < _FINALISTS or c == default]
    times = measure(leaders, _FINAL_REPEATS)
    for config, ms in times.items():
        if is_right and not is_right(ready[config](*job.args)):
            warnings.warn(f"{config} computes {problem} wrongly, and is passed over.", stacklevel=2)
            continue
        if flag("TRITON_PRINT_AUTOTUNING"):
            print(
                f"ocnn timed {len(screened)} configs for {problem} on {job.rows} rows: "
                f"{config} takes {ms:.3f} ms"
            )
        return Result(config, mode, ms, times.get(default))
    return None
