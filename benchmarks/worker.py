"""The process of one library. It reads a task, then waits for a line before each phase."""

import gc
import importlib
import os
import platform
import sys
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks import results, survey, timing
from benchmarks.bench import CLOUDS_IN_TURN, Bench, Figures
from benchmarks.cases import OURS, PACKAGES, SPCONV, Case
from benchmarks.task import PHASES, Task


class Worker:
    def __init__(self, task: Task) -> None:
        if task.device == "cuda" and not torch.cuda.is_available():
            raise SystemExit("PyTorch sees no GPU; only the cpu suite runs without one.")
        self.task, self.bench = task, Bench(task)
        self.on_gpu = task.device == "cuda"
        self.needs_tuning = self.on_gpu and not (task.measures_start or task.is_survey)
        self.wait_for_compiler: Callable[[], None] = lambda: None

    def compile(self) -> None:
        """Runs beside the other workers, so nothing may be timed."""
        task = self.task
        for case in task.cases:
            if not case.is_job:
                self.bench.batch(case)
        if not self.needs_tuning or task.library == SPCONV:
            return
        if task.library == OURS:
            self._compile_ours()
        else:
            from benchmarks import precompile

            self.wait_for_compiler = precompile.start_compiling_peer(
                PACKAGES[task.library], self._run_all_cases, task.quick
            )

    def tune(self) -> None:
        """Has the GPU to itself."""
        self.wait_for_compiler()
        if self.task.is_survey:
            survey.prepare(self.task)
        if self.needs_tuning:
            self._run_all_cases()

    def measure(self) -> None:
        """Has the machine to itself."""
        task, journal = self.task, Path(self.task.journal)
        results.append(journal, {"environment": self._environment()})

        def record(case: Case, measure: Callable[[Case], Figures]) -> None:
            results.append(journal, results.record(task.library, case, _attempt(case, measure)))

        for case in task.cases:
            record(case, partial(survey.measure, task) if task.is_survey else self.bench.measure)
        # The profiler comes last, because launches stay slower once it has been attached.
        for case in task.cases:
            if self.on_gpu and case.suite in ("step", "voxels"):
                record(case, lambda case: timing.profile(self.bench.call(case), CLOUDS_IN_TURN))

    def _compile_ours(self) -> None:
        import ocnn

        self._run_all_cases()
        ocnn.tuning.finish_compiling()
        # From here on a layer is searched at once, as it would be in the course of a long run.
        os.environ["OCNN_QUICK_START"] = "0"
        ocnn.nn.kernels.autotuner.load_autotune_cache()

    def _run_all_cases(self) -> None:
        for case in self.task.cases:
            _attempt(case, self._run_once)

    def _run_once(self, case: Case) -> Figures:
        call = self.bench.call(case)
        for _ in range(1 + case.graphed):  # The fused kernels are met in the second call.
            call()
        torch.cuda.synchronize()
        return {}

    def _environment(self) -> dict[str, Any]:
        task = self.task
        found: dict[str, Any] = {
            "versions": {task.library: self.bench.version, "torch": str(torch.__version__)},
            "quick": task.quick,
        }
        if task.group == "cpu" or not self.on_gpu:
            threads = f"{torch.get_num_threads()} thread(s), torch {found['versions'].pop('torch')}"
            found["cpu"] = f"{_processor()}, {threads}"
        if task.group != "cpu":
            found["scenes"] = "real scans" if task.scans else "generated"
            found["device"] = torch.cuda.get_device_name() if self.on_gpu else "CPU"
        if self.on_gpu:
            found["versions"]["triton"] = importlib.import_module("triton").__version__
            if task.library == OURS and task.group == "main":
                found["ceilings"] = timing.ceilings()
                found["search"] = os.environ.get("OCNN_AUTOTUNE") or "quick"
        return found


def _attempt(case: Case, action: Callable[[Case], Figures]) -> Figures:
    gc.collect()  # The graphs of an earlier case hold their memory until then.
    start = time.monotonic()
    try:
        figures = action(case)
    except Exception as error:
        traceback.print_exc()
        figures = {"failure": f"{type(error).__name__}: {error}".splitlines()[0][:200]}
    print(f"{time.monotonic() - start:5.1f} s  {case.suite}: {case.label} {case.precision}")
    return figures


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return names[0] if names else platform.machine()


def main() -> None:
    replies = int(sys.argv[1])
    worker = Worker(Task.from_json(input()))
    for phase in PHASES:
        if not sys.stdin.readline():
            return
        print(f"--- {phase}")
        getattr(worker, phase)()
        gc.collect()
        torch.cuda.empty_cache()
        os.write(replies, b".")


if __name__ == "__main__":
    main()
