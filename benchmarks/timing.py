"""Clocks and gauges. Off the GPU, times are wall times and the rest is left out."""

import gc
import math
import statistics
import time
from collections.abc import Callable

import torch

Call = Callable[[], object]

# A graphed model is learnt, captured, and then finds its shortcuts.
_CALLS_TO_SETTLE = 3


def gpu_ms(call: Call, repeats: int = 15, lead_cycles: int = 10_000_000) -> float:
    """Median GPU time with a cold L2. The GPU first idles, so that the host runs ahead of it."""
    flush = torch.empty(128 << 20, dtype=torch.uint8, device="cuda")
    call()
    spans = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(repeats)]
    for start, end in spans:
        flush.zero_()
        torch.cuda._sleep(lead_cycles)
        start.record()
        call()
        end.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in spans)


def seconds(call: Call, device: str) -> float:
    """Wall time from an idle device to an idle device."""
    synchronize = torch.cuda.synchronize if device == "cuda" else torch.cpu.synchronize
    synchronize()
    start = time.perf_counter()
    call()
    synchronize()
    return time.perf_counter() - start


def wall_ms(call: Call, device: str, repeats: int) -> float:
    """Median wall time, after calls that let the allocator settle."""
    for _ in range(8 if device == "cuda" else 1):
        call()
    return 1e3 * statistics.median(seconds(call, device) for _ in range(repeats))


def host_ms(call: Call, device: str, repeats: int) -> float:
    """As `wall_ms`, but only until `call` returns."""
    spans = []

    def timed() -> None:
        start = time.perf_counter()
        call()
        spans.append(time.perf_counter() - start)

    wall_ms(timed, device, repeats)
    return 1e3 * statistics.median(spans[-repeats:])


def device_ms(call: Call, device: str) -> float:
    return gpu_ms(call) if device == "cuda" else wall_ms(call, device, 1)


def memory(call: Call, device: str) -> dict[str, float]:
    """The most that `call` allocates at once, and what its result keeps alive."""
    if device != "cuda":
        return {}
    gc.collect()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    result = call()
    peak, retained = torch.cuda.max_memory_allocated(), torch.cuda.memory_allocated()
    del result
    return {"peak_mb": (peak - before) / 1e6, "retained_mb": (retained - before) / 1e6}


def profile(call: Call, repeats: int) -> dict[str, float]:
    """How many kernels, copies and fills a call puts on the GPU, and for how long any runs.

    `tables_ms` is the part in which our kernels fill neighbour tables.
    """
    for _ in range(_CALLS_TO_SETTLE):
        call()
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        for _ in range(repeats):
            call()
        torch.cuda.synchronize()
    events = [
        (event.time_range.start, event.time_range.end, event.name)
        for event in profiler.events() or []
        if event.device_type == torch.autograd.DeviceType.CUDA and not event.is_user_annotation
    ]
    spans = sorted((start, end) for start, end, _ in events)
    tables = sum(end - start for start, end, name in events if name == "_table_kernel")
    return {
        "gpu_ms": covered(spans) / 1e3 / repeats,
        "tables_ms": tables / 1e3 / repeats,
        "launches": round(len(spans) / repeats),
    }


def covered(spans: list[tuple[float, float]]) -> float:
    """The length of the union of sorted intervals. Those of two streams may overlap."""
    total, reached = 0.0, -math.inf
    for start, end in spans:
        total += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return total


def ceilings() -> dict[str, float]:
    """What this card reaches in a large matrix product (TFLOP/s) and a large copy (TB/s)."""
    side = 8192

    def tflops(dtype: torch.dtype) -> float:
        a, b = torch.randn(2, side, side, dtype=dtype, device="cuda")
        return 2 * side**3 / gpu_ms(lambda: a @ b.T) / 1e9

    source, target = torch.randn(2, 1 << 28, device="cuda")
    return {
        "float16": tflops(torch.float16),
        "bfloat16": tflops(torch.bfloat16),
        "tf32": tflops(torch.float32),
        "bandwidth": 2 * source.nbytes / gpu_ms(lambda: target.copy_(source)) / 1e9,
    }
