"""Compares an exported segmenter with ocnn's own CPU path: labels, CPU time and peak memory.

    python -m tools.measure_onnx CHECKPOINT MODEL.onnx TILE.laz --copies 10

Each side runs in a process of its own, on one thread, and that of onnxruntime imports no torch.
"""

import argparse
import itertools
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import laspy
import numpy as np

_RUNS = 3
_Labeller = Callable[[np.ndarray, np.ndarray], np.ndarray]


def load_onnx(path: str) -> tuple[_Labeller, list[str], float]:
    """The function that gives class indices, the fields that it takes, and the cube's side."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    about = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
    assert "torch" not in sys.modules

    def label(points: np.ndarray, features: np.ndarray) -> np.ndarray:
        return session.run(None, {"points": points, "features": features})[0].argmax(1)

    return label, about["fields"], about["max_extent"]


def load_ocnn(path: str) -> tuple[_Labeller, list[str], float]:
    """As `load_onnx`. The task takes the whole cube as one tile, as the file does."""
    from ocnn.octree import Points
    from ocnn.train import load_task

    task = load_task(path, "cpu")
    task.config.tiles.size, task.config.tiles.margin = None, 0

    def label(points: np.ndarray, features: np.ndarray) -> np.ndarray:
        return task.predict(Points(points, features=features)).numpy()

    return label, task.config.data.fields, task.config.octree.side


def copies_in_cube(xyz: np.ndarray, count: int, side: float) -> np.ndarray:
    """Copies of a cloud beside and above each other, none of which overlap."""
    steps = np.ptp(xyz, axis=0) + 1
    slots = list(itertools.product(*(range(int((side + 1) // step)) for step in steps[::-1])))
    if len(slots) < count:
        sys.exit(f"The cube holds {len(slots)} copies of this tile. Lower --copies.")
    return np.concatenate([xyz + steps * slot[::-1] for slot in slots[:count]])


def measure(model: str, tile: str, copies: int, labels: Path) -> dict[str, float]:
    label, fields, side = (load_onnx if model.endswith(".onnx") else load_ocnn)(model)
    las = laspy.read(tile)
    points = copies_in_cube(las.xyz, copies, side)
    features = np.tile(np.column_stack([las[name] for name in fields]), (copies, 1))
    start, times = time.process_time(), []
    for _ in range(_RUNS):
        before = time.process_time()
        np.save(labels, label(points, features.astype(np.float32)))
        times.append(time.process_time() - before)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    median = statistics.median(times)
    return {"points": len(points), "start s": start, "labelling s": median, "peak MiB": peak}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("checkpoint", "onnx", "tile"):
        parser.add_argument(name)
    parser.add_argument("--copies", type=int, default=1, help="label so many copies as one cloud")
    parser.add_argument("--side", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.side:
        print(json.dumps(measure(args.side[0], args.tile, args.copies, args.side[1])))
        return
    with tempfile.TemporaryDirectory() as folder:
        results = {args.checkpoint: f"{folder}/ocnn.npy", args.onnx: f"{folder}/onnx.npy"}
        for model, labels in results.items():
            print(model, end=" ", flush=True)
            command = [sys.executable, __file__, *sys.argv[1:], "--side", model, labels]
            subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True)
        ours, theirs = map(np.load, results.values())
    print(f"{(ours != theirs).sum()} of {len(ours)} labels differ")


if __name__ == "__main__":
    main()
