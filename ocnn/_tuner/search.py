"""Times configs on the GPU."""

import contextlib
import statistics
import warnings
from collections.abc import Callable
from typing import Any

import torch

from ocnn._designs import PLAIN, Config, Designs, design_named, launcher_for, load_launchers
from ocnn._operands import Job, KernelMap, Problem
from ocnn._runtime import Gpu, Kernel, Mode, Wait, current_mode, flag, gpu_of, private
from ocnn._tuner.candidates import default_config, list_candidates
from ocnn._tuner.results import Result

# The GPU sleeps for this many cycles, about 0.5 ms, while the host queues the call. The events then
# measure GPU time only, without launch overhead.
_LEAD_CYCLES = 1_000_000
# Queuing the kernels of the plans as well takes the host several times as long.
_LEAD_CYCLES_WITH_PLANS = 4 * _LEAD_CYCLES
# About this many launches share a plan: those of a level's layers, forward and backward.
_LAUNCHES_PER_PLAN = 8
_SCREENING_REPEATS = 3
_FINALISTS = 4  # of each design
_FINAL_REPEATS = 9


def is_recording(device: torch.device) -> bool:
    """Whether a graph is being recorded, in which case a timing run would become part of it."""
    with torch.cuda.device(device if device.type == "cuda" else -1):
        return current_mode() in (Mode.CAPTURED, Mode.TRACED, Mode.COMPILED)


def gpu_ms(
    call: Callable[[], object], device: torch.device, repeats: int, lead: int = _LEAD_CYCLES
) -> float:
    """The median time of `call` on the device's current stream, starting from a cold L2 cache."""
    with torch.cuda.device(device):
        cache_size = torch.cuda.get_device_properties(device).L2_cache_size
        flush = torch.empty(2 * cache_size, dtype=torch.uint8, device=device)
        call()  # builds the plans
        spans = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(repeats)]
        for start, end in spans:
            flush.zero_()
            private.sleep_on_gpu(lead)
            start.record()
            call()
            end.record()
        end.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in spans)


def _cost_ms(launcher: Any, job: Job, repeats: int) -> float:
    """The time of a launch, with its share of the time that its plans take to build."""
    args = _without_plans(job)
    launch = gpu_ms(lambda: launcher(*args), job.device, repeats)
    if not any(isinstance(arg, KernelMap) and arg.table is not None for arg in args):
        return launch
    args = ()  # Free these plans before more are built.
    first = gpu_ms(
        lambda: launcher(*_without_plans(job)), job.device, repeats, _LEAD_CYCLES_WITH_PLANS
    )
    return launch + max(0.0, first - launch) / _LAUNCHES_PER_PLAN


def _without_plans(job: Job) -> tuple[Any, ...]:
    """The job's arguments with a kernel map of their own, so that the user's gets no plans."""
    return tuple(KernelMap(a.table, a.spec) if isinstance(a, KernelMap) else a for a in job.args)


def candidate_kernels(problem: Problem, gpu: Gpu, mode: str, designs: Designs) -> list[Kernel]:
    """What has to be compiled for `search_configs`."""
    launchers = (
        launcher_for(problem, c, gpu) for c in list_candidates(problem, gpu, mode, designs)
    )
    return list(dict.fromkeys(kernel for launcher in launchers for kernel in launcher.kernels))


def search_configs(
    job: Job, mode: str, designs: Designs, is_right: Callable[[torch.Tensor], bool] | None = None
) -> Result | None:
    """The cheapest of the "quick" or "full" candidates, or None if none of them runs.

    A launcher writes only to tensors that it allocates and draws no random numbers, so trials have
    no side effects. Each trial times the whole call, including the split-K reduction and casts.
    """
    problem, device, gpu = job.problem, job.device, gpu_of(job.device)
    ready: dict[Config, Any] = {
        c: launcher_for(problem, c, gpu) for c in list_candidates(problem, gpu, mode, designs)
    }
    broken = load_launchers(ready.values(), device)

    def measure(configs: list[Config], repeats: int) -> dict[Config, float]:
        times, progress = {}, Wait("timing kernel configs", len(configs))
        for done, config in enumerate(configs, 1):
            # A trial that fails is usually out of memory. Other errors recur in the real launch.
            with contextlib.suppress(RuntimeError):
                times[config] = _cost_ms(ready[config], job, repeats)
            progress.update(done)
        return dict(sorted(times.items(), key=lambda item: item[1]))

    screened = measure([c for c in ready if ready[c] not in broken], _SCREENING_REPEATS)
    # The winner of many short trials is partly lucky, so the best few are timed again for longer.
    finalists = {default_config(problem, gpu), default := default_config(problem, gpu, designs)}
    for design in designs:
        finalists.update([c for c in screened if c.design == design.name][:_FINALISTS])
    times = measure([c for c in screened if c in finalists], _FINAL_REPEATS)

    def passes(config: Config) -> bool:
        if is_right and not is_right(ready[config](*_without_plans(job))):
            warnings.warn(f"{config} computes {problem} wrongly, and is passed over.", stacklevel=2)
            return False
        return True

    ranking = iter(times)
    if config := next(filter(passes, ranking), None):
        ms, runners_up = times[config], (c for c in ranking if c.design == PLAIN.name)
        plain = config if config.design == PLAIN.name else next(filter(passes, runners_up), None)
        if flag("TRITON_PRINT_AUTOTUNING"):
            print(
                f"ocnn timed {len(screened)} configs for {problem} on {job.rows} rows: "
                f"{config} takes {ms:.3f} ms"
            )
        # A design that failed counts as searched, or `ocnn tune` would never be done with it.
        searched = {c.design: design_named(c.design).version for c in ready}
        return Result(config, mode, ms, times.get(default), searched, plain)
    if times:  # The default is among them, and would run in place of a winner.
        raise FloatingPointError(
            f"Every config that was checked computes {problem} wrongly on this GPU. Set "
            "OCNN_DISABLE_TRITON=1 to run on PyTorch, and report the output of `ocnn info`."
        )
    return None
