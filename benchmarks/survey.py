"""The survey suite: `predict` on one large LAZ file, and training on large files.

The files are LiDAR HD tiles laid side by side, and the model is that of the shipped config.
"""

import contextlib
import os
import resource
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock

from benchmarks.cases import Case
from benchmarks.task import Task

Figures = dict[str, Any]

CONFIG = Path(__file__).parents[1] / "projects" / "configs" / "ign_lidar_hd.yaml"
# The copies of all tiles along each side of a file. Six tiles of 50 m have 406,000 points.
_COPIES = {"large": 16, "shuffled": 16, "fifth": 7, "large files": 5}
_TRAINING_FILES, _WARM_STEPS, _STEPS = 4, 100, 600
_QUIET = ("train.progress_bar=false", "data.val=[]", "train.epochs=1")


def prepare(task: Task) -> None:
    """Makes the files and the model and warms the caches, in a process whose memory is its own."""
    folder = _folder()
    with FileLock(folder / "lock"):
        if not (folder / "run" / "last.ckpt").exists():
            subprocess.run([sys.executable, "-m", "benchmarks.survey", task.to_json()], check=True)


def measure(task: Task, case: Case) -> Figures:
    folder = _folder()
    if case.kind == "survey-train":
        root = Path(task.tiles or "") if case.scene == "small tiles" else folder
        return measure_training(root, task.device, task.quick)
    source = folder / f"{case.scene}.laz"
    if not source.exists():
        command = [sys.executable, "-m", "benchmarks.survey", task.to_json(), case.scene]
        subprocess.run(command, check=True)
    return measure_prediction(folder / "run", source, task.device)


def measure_prediction(run: Path, source: Path, device: str) -> Figures:
    """From the call to its return, with the picture, in a process that has not used the GPU."""
    import ocnn.io
    import ocnn.train

    with tempfile.TemporaryDirectory() as output, _peak_memory() as figures:
        start = time.perf_counter()
        report = ocnn.train.predict(run, source, output, device=device)
        figures["seconds"] = time.perf_counter() - start
    if report.failed:
        raise RuntimeError(report.failed[source])
    millions = ocnn.io.open_points(source).count / 1e6
    return figures | {"millions": millions, "millions_a_second": millions / figures["seconds"]}


def measure_training(root: Path, device: str, quick: bool) -> Figures:
    """The steps of one epoch, after those in which the graphs are captured."""
    import ocnn.train

    warm, steps = (1, 2) if quick else (_WARM_STEPS, _STEPS)
    times = []

    class Timed(ocnn.train.Segmentation):
        def on_train_batch_end(self, *arguments: Any) -> None:
            if self.global_step in (warm, steps):
                if device == "cuda":
                    torch.cuda.synchronize()
                times.append(time.perf_counter())

    with tempfile.TemporaryDirectory() as output, _peak_memory(with_children=False) as figures:
        start = time.perf_counter()
        ocnn.train.train(_config(root, Path(output), device, steps, quick), Timed)
        figures["seconds"] = time.perf_counter() - start
    return figures | {"steps_a_second": (steps - warm) / (times[1] - times[0])}


def write_survey(tiles: Path, path: Path, copies: int, shuffled: bool, north: int = 0) -> None:
    """Lays all tiles side by side, `copies` times along x and along y, `north` such files up."""
    import laspy

    files = [laspy.read(file) for file in sorted(tiles.rglob("*.laz"))]
    header, block = files[0].header, np.concatenate([file.points.array for file in files])
    scale = np.array(header.scales)
    stored = np.rint((np.concatenate([file.xyz for file in files]) - header.offsets) / scale)
    block["X"], block["Y"], block["Z"] = stored.T
    step_x, step_y = np.ptp(stored[:, :2], axis=0).astype(np.int64) + 1
    order = np.arange(len(block) * copies**2, dtype=np.int32)
    if shuffled:
        np.random.default_rng(0).shuffle(order)
    path.parent.mkdir(exist_ok=True)
    with laspy.open(path, "w", header=header) as writer:
        for part in np.array_split(order, len(order) // 4_000_000 + 1):
            copy, row = np.divmod(part, len(block))
            points = block.take(row)
            points["X"] += step_x * (copy // copies)
            points["Y"] += step_y * (copy % copies + north * copies)
            writer.write_points(laspy.PackedPointRecord(points, header.point_format))


def _config(root: Path, output: Path, device: str, steps: int, quick: bool) -> Any:
    import ocnn.train

    batch = 2 if quick else 8
    settings = [f"data.root={root}", f"output={output}", f"train.device={device}", *_QUIET]
    settings += [f"train.batch_size={batch}", f"train.samples_per_epoch={steps * batch}"]
    return ocnn.train.load_config(CONFIG, settings + ["model.channels=[4,4]"] * quick)


def _folder() -> Path:
    return Path(os.environ["SURVEY_FOLDER"])


@contextlib.contextmanager
def _peak_memory(with_children: bool = True) -> Iterator[Figures]:
    """This process's peak, plus the greatest sum over its children, which run the LAZ codec."""
    figures: Figures = {}
    done, children = threading.Event(), [0]

    def watch() -> None:
        own_program = Path("/proc/self/cmdline").read_bytes()
        while with_children and not done.wait(0.25):
            pages = 0
            for folder in Path("/proc").glob("[0-9]*"):
                with contextlib.suppress(OSError):
                    status = (folder / "stat").read_text().rpartition(")")[2].split()
                    # Until it has started its program, a child shows its parent's memory.
                    is_child = int(status[1]) == os.getpid()
                    if is_child and (folder / "cmdline").read_bytes() != own_program:
                        pages += int(status[21])
            children.append(pages * resource.getpagesize())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield figures
    finally:
        done.set()
        watcher.join()
    own = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    figures["host_gb"] = (own + max(children)) / 1e9


def _main(task: Task, scene: str | None = None) -> None:
    import ocnn.train

    folder, tiles = _folder(), Path(task.tiles or "")
    copies = dict.fromkeys(_COPIES, 1) if task.quick else _COPIES
    if scene:
        write_survey(tiles, folder / f"{scene}.laz", copies[scene], scene == "shuffled")
        return
    for north in range(_TRAINING_FILES):
        write_survey(tiles, folder / "train" / f"{north}.laz", copies["large files"], False, north)
    steps = 2 if task.quick else _STEPS
    ocnn.train.train(_config(tiles, folder / "run", task.device, steps, task.quick))
    for _ in range(0 if task.quick else 2):
        measure_prediction(folder / "run", folder / "train" / "0.laz", task.device)
        ocnn.tuning.finish_compiling()


if __name__ == "__main__":
    _main(Task.from_json(sys.argv[1]), *sys.argv[2:])
