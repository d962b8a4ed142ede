"""The start suite: what empty caches cost a user's own loop, and a small training job."""

import contextlib
import io
import itertools
import statistics
import tempfile
import time
from collections.abc import Iterator
from typing import Any

from benchmarks import timing
from benchmarks.survey import CONFIG

Figures = dict[str, Any]

_JOB_SETTINGS = ("model.channels=[16,24,32,48,64,64]", "model.blocks=1", "train.epochs=4")
_SETTLED_STEPS = 20


def measure_steps(step: timing.Call, device: str) -> Figures:
    """The first step, and those that follow until the kernels of every layer are compiled."""
    from ocnn._tuner import shared_tuner

    with _counting() as figures:
        figures["seconds"] = timing.seconds(step, device)
    start, early = time.perf_counter(), []
    while shared_tuner.is_compiling:
        early.append(timing.seconds(step, device))
    # The first of these loads the new kernels, and captures a graphed model again.
    late = [timing.seconds(step, device) for _ in range(_SETTLED_STEPS)]
    if early:
        figures["settled_after"] = time.perf_counter() - start - sum(late[1:])
        figures["early_ms"] = 1e3 * statistics.median(early)
    return figures | {"stall": max(early + late), "ms": 1e3 * statistics.median(late)}


def measure_job(tiles: str, quick: bool) -> Figures:
    """`ocnn train`, from its call to its return. Afterwards the caches are complete."""
    import ocnn.train

    starts = []

    class Timed(ocnn.train.Segmentation):
        def forward(self, batch: Any) -> Any:
            starts.append(time.perf_counter())
            return super().forward(batch)

    shorter = ["train.epochs=1", "train.samples_per_epoch=24"] * quick
    with tempfile.TemporaryDirectory() as output, _counting() as figures:
        settings = [f"data.root={tiles}", f"output={output}", *_JOB_SETTINGS, *shorter]
        config = ocnn.train.load_config(CONFIG, settings)
        start = time.perf_counter()
        ocnn.train.train(config, Timed)
        figures["seconds"] = time.perf_counter() - start
    ocnn.tuning.finish_compiling()
    return figures | {"stall": max(b - a for a, b in itertools.pairwise(starts[1:]))}


@contextlib.contextmanager
def _counting() -> Iterator[Figures]:
    """Counts the searches and the compilations that this process itself waits for."""
    import triton

    hits: list[bool] = []
    figures: Figures = {}
    triton.knobs.compilation.listener = lambda *, cache_hit, **_: hits.append(cache_hit)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        yield figures
    print(printed.getvalue(), end="")
    # With TRITON_PRINT_AUTOTUNING, the tuner prints a line for each search.
    figures |= {"searches": printed.getvalue().count("ocnn timed"), "compiled": hits.count(False)}
