"""Times configs on the GPU."""

import contextlib
import functools
import statistics
import warnings
from collections.abc import Callable

import torch

from ocnn._operands import Config, Job, Problem
from ocnn._runtime import Gpu, Kernel, Mode, Wait, current_mode, flag, gpu_of
from ocnn._tuner.candidates import default_config, list_candidates
from ocnn._tuner.results import Result

# The GPU sleeps for this many cycles, about 0.5 ms, while the host queues the call. The events then
# measure GPU time only, without launch overhead.
_LEAD_CYCLES = 1_000_000
_SCREENING_REPEATS = 3
_FINALISTS = 4
_FINAL_REPEATS = 9


def is_recording(device: torch.device) -> bool:
    """Whether a graph is being recorded, in which case a timing run would become part of it."""
    with torch.cuda.device(device if device.type == "cuda" else -1):
        return current_mode() in (Mode.CAPTURED, Mode.TRACED, Mode.COMPILED)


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


def candidate_kernels(problem: Problem, gpu: Gpu, mode: str) -> list[Kernel]:
    """What has to be compiled for `search_configs`."""
    from ocnn._kernels import launcher_for

    launchers = (launcher_for(problem, c, gpu) for c in list_candidates(problem, gpu, mode))
    return list(dict.fromkeys(kernel for launcher in launchers for kernel in launcher.kernels))


def search_configs(
    job: Job, mode: str, is_right: Callable[[torch.Tensor], bool] | None = None
) -> Result | None:
    """The fastest of the "quick" or "full" candidates, or None if none of them runs.

    A launcher writes only to tensors that it allocates and draws no random numbers, so trials have
    no side effects. Each trial times the whole call, including the split-K reduction and casts.
    """
    from ocnn._kernels import launcher_for, load_launchers

    problem, device, gpu = job.problem, job.device, gpu_of(job.device)
    ready = {c: launcher_for(problem, c, gpu) for c in list_candidates(problem, gpu, mode)}
    broken = load_launchers(ready.values(), device)

    def measure(configs: list[Config], repeats: int) -> dict[Config, float]:
        times, progress = {}, Wait("timing kernel configs", len(configs))
        for done, config in enumerate(configs, 1):
            # A trial that fails is usually out of memory. Other errors recur in the real launch.
            with contextlib.suppress(RuntimeError):
                times[config] = gpu_ms(functools.partial(ready[config], *job.args), device, repeats)
            progress.update(done)
        return dict(sorted(times.items(), key=lambda item: item[1]))

    screened = measure([c for c in ready if ready[c] not in broken], _SCREENING_REPEATS)
    # The winner of many short trials is partly lucky, so the best few are timed again for longer.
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
    if times:  # The default is among them, and would run in place of a winner.
        raise FloatingPointError(
            f"Every config that was checked computes {problem} wrongly on this GPU. Set "
            "OCNN_DISABLE_TRITON=1 to run on PyTorch, and report the output of `ocnn info`."
        )
    return None
