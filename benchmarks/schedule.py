"""Starts the workers, and gives each its turn.

All compile at once. Then they tune one at a time, while the peers' compilers may still be
running. Only when all are tuned is each measured, alone: a step's wall time is bound by the host.
"""

import contextlib
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import results
from benchmarks.cases import OCNN_2, OURS, SPCONV_TRITON
from benchmarks.task import Task

_ROOT = Path(__file__).resolve().parents[1]


class WorkerProcess:
    """A worker that crashes or overruns is stopped, and loses only the cases it had left."""

    def __init__(self, task: Task, environment: dict[str, str], log: Path) -> None:
        self.task, self.log, self.alive = task, log, True
        self._replies, reply_end = os.pipe()
        # -P keeps the working directory, which may hold our ocnn, from hiding the peer's.
        command = [sys.executable, "-P", "-u", "-m", "benchmarks.worker", str(reply_end)]
        with log.open("w") as output:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env=environment,
                pass_fds=[reply_end],
                process_group=0,
                bufsize=0,
            )
        if cores := task.cases[0].cores:
            os.sched_setaffinity(self._process.pid, sorted(os.sched_getaffinity(0))[:cores])
        os.close(reply_end)
        self._send(task.to_json())

    def begin(self, phase: str) -> None:
        self._phase, self._began = phase, time.monotonic()
        self._send(phase)

    def finish(self, timeout: float) -> None:
        """Waits for the phase to end."""
        if not self.alive:
            return
        left = max(0.0, self._began + timeout - time.monotonic())
        if not select.select([self._replies], [], [], left)[0]:
            self._fail(f"took more than {timeout:g} s")
        elif not os.read(self._replies, 1):
            self._fail("ended: " + "".join(self.log.read_text(errors="replace").splitlines()[-1:]))
        elif (elapsed := time.monotonic() - self._began) >= 1:
            print(f"{self.task.name}: {self._phase} done after {elapsed:.0f} s", flush=True)

    def stop(self, grace: float = 0) -> None:
        """Ends the worker and the compilers that it started."""
        if self.alive:
            self.alive = False
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.communicate(timeout=grace)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            os.close(self._replies)

    def _send(self, line: str) -> None:
        if self.alive and self._process.stdin:
            with contextlib.suppress(BrokenPipeError):  # `finish` reports it.
                self._process.stdin.write(f"{line}\n".encode())

    def _fail(self, reason: str) -> None:
        self.stop()
        failure = f"{self._phase} {reason}"
        print(f"{self.task.name}: {failure} (see {self.log})", flush=True)
        journal = Path(self.task.journal)
        done = results.load([journal]).figures
        for case in self.task.cases:
            if self.task.library not in done.get(case, {}):
                lost = results.record(self.task.library, case, {"failure": failure})
                results.append(journal, lost)


def run(tasks: list[Task], peers: dict[str, Path], logs: Path, timeout: float) -> None:
    """Runs the tasks, allowing each phase of each `timeout` seconds."""
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        workers = []
        for task in tasks:
            environment = _environment(task, peers.get(task.library), Path(scratch))
            workers.append(WorkerProcess(task, environment, logs / f"{task.name}.log"))
            stack.callback(workers[-1].stop)
            workers[-1].begin("compile")
        for worker in workers:
            worker.finish(timeout)
        compiles_longest = (OCNN_2, SPCONV_TRITON)
        for worker in sorted(workers, key=lambda worker: worker.task.library in compiles_longest):
            worker.begin("tune")
            worker.finish(timeout)
        for worker in workers:
            worker.begin("measure")
            worker.finish(timeout)
            worker.stop(grace=10)


def _environment(task: Task, peer: Path | None, scratch: Path) -> dict[str, str]:
    """Every tuner starts from an empty cache, and in the start suite so does Triton."""
    path = [peer and peer.resolve(), _ROOT, os.environ.get("PYTHONPATH")]
    settings = {
        "PYTHONPATH": os.pathsep.join(str(folder) for folder in path if folder),
        "PYTHONFAULTHANDLER": "1",
        "PYTHONUTF8": "1",
        "OCNN_ALLOW_TF32": "1",
        "OCNN_AUTOTUNE_CACHE_PATH": str(scratch / f"{task.name}.json"),
        "OCNN_AUTOSAVE_AUTOTUNE": str(int(task.library == OURS)),
    }
    if task.measures_start:
        caches = scratch / task.group.replace("warm", "cold")  # It finds what the cold one left.
        settings["OCNN_AUTOTUNE_CACHE_PATH"] = str(caches / "autotune.json")
        settings["TRITON_CACHE_DIR"] = str(caches / "triton")
        settings["TRITON_PRINT_AUTOTUNING"] = "1"
    if task.is_survey:
        settings["OCNN_AUTOTUNE_CACHE_PATH"] = str(scratch / "survey.json")
        settings["SURVEY_FOLDER"] = str(scratch)
    if task.group == "cpu":
        settings["CUDA_VISIBLE_DEVICES"] = ""  # With a GPU in sight, ocnn 2.3.3 insists on it.
    if task.quick:
        settings["OCNN_AUTOTUNE"] = "off"
    return dict(os.environ) | settings
