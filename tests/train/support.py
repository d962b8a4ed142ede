"""Tiny data sets, and configs that train on them in seconds."""

import os
from pathlib import Path

import laspy
import numpy as np
import torch

from ocnn.train import load_config

REPOSITORY = Path(__file__).parents[2]
ORIGIN = np.array([770_500.0, 6_277_500.0, 20.0])
GROUND, ROOF, NOISE = 2, 6, 64
ONE_STEP = ("train.epochs=1", "train.samples_per_epoch=1")

SEGMENTATION = """\
task: segmentation
data:
  fields: [intensity]
  height_windows: [8]
  classes: {ground: 2, roof: [6, 7]}
  ignore: [64]
octree: {depth: 5, voxel_size: 1}
tiles: {crop: 12, size: 10, margin: 3}
augment: {rotate: [0, 0, 180], flip: xy, scale: 0.1, drop: 0.2}
model: {channels: [8, 8], blocks: 1}
optimizer: {lr: 0.02}
train: {epochs: 2, samples_per_epoch: 24, batch_size: 2, device: cpu, progress_bar: false}
"""

CLASSIFICATION = """\
task: classification
octree: {depth: 3, features: LP}
augment: {rotate: [0, 0, 180]}
model: {stages: 2, blocks: 1}
optimizer: {lr: 0.003, warmup: 0.2}
train: {epochs: 3, samples_per_epoch: 96, batch_size: 4, device: cpu, progress_bar: false}
"""


def scene(seed, count=600):
    """Flat ground with a roof above a part of it, in map coordinates, and its labels."""
    rng = np.random.default_rng(seed)
    xyz = rng.uniform(0, [16, 16, 0.2], (count, 3))
    roof = (abs(xyz[:, :2] - rng.uniform(4, 12, 2)) < 3).all(1)
    xyz[roof, 2] += 4
    labels = np.where(roof, ROOF, GROUND)
    # Some wrong labels keep the scores below 100, where any two counts would agree.
    labels[: 10 + seed], labels[-5:] = ROOF, NOISE
    return xyz + ORIGIN, labels


def write_las(path, xyz, labels, withheld=None, wkt='LOCAL_CS["site"]', **fields):
    header = laspy.LasHeader(version="1.4", point_format=7 if "red" in fields else 6)
    header.scales, header.offsets = np.full(3, 0.01), ORIGIN
    header.vlrs.append(laspy.vlrs.known.WktCoordinateSystemVlr(wkt))
    las = laspy.LasData(header)
    las.x, las.y, las.z = xyz.T
    las.classification = labels
    if withheld is not None:
        las.withheld = withheld
    las.intensity = np.arange(len(xyz)) % 97
    las.gps_time = np.arange(len(xyz)) / 8
    for name, values in fields.items():
        las[name] = values
    path.parent.mkdir(parents=True, exist_ok=True)
    las.write(path)
    return path


def write_scenes(root):
    """Two training scenes, and three for validation, which two processes cannot share evenly."""
    for seed, split in enumerate(["train", "train", "val", "val", "val"]):
        write_las(root / split / f"{seed}.laz", *scene(seed))
    (root / "config.yaml").write_text(SEGMENTATION)
    return root


def write_objects(root, layout="{name}/{split}", names=("pole", "slab")):
    rng = np.random.default_rng(0)
    for name, size in zip(names, ([0.3, 0.3, 5], [4, 4, 0.2]), strict=True):
        for split, count in (("train", 4), ("val", 3)):
            folder = root / layout.format(name=name, split=split)
            folder.mkdir(parents=True)
            for number in range(count):
                np.save(folder / f"{number}.npy", rng.uniform(0, size, (60, 3)) + ORIGIN)
    (root / "config.yaml").write_text(CLASSIFICATION)
    return root


def write_table(path, header="", **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savetxt(path, np.column_stack(list(columns.values())), "%.10g", header=header, comments="")
    return path


def intensity(count=600):
    return np.arange(count) % 97.0


def write_arrays(path, xyz, **fields):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savez(path, points=xyz, **{"intensity": intensity(len(xyz))} | fields)
    return path


def as_version_1(checkpoint, path):
    """Saves a checkpoint again, without what version 2 added."""
    stored = torch.load(checkpoint)
    stored["ocnn"]["version"] = 1
    del stored["ocnn"]["inputs"], stored["ocnn"]["config"]["data"]["robust_heights"]
    torch.save(stored, path)
    return path


def arguments(root, output, *overrides):
    return [str(root / "config.yaml"), f"data.root={root}", f"output={output}", *overrides]


def configure(root, output, *overrides):
    path, *overrides = arguments(root, output, *overrides)
    return load_config(path, overrides)


def child_environment():
    """One thread, as in these tests' own process, so that sums are taken in the same order."""
    path = os.pathsep.join(filter(None, [str(REPOSITORY), os.environ.get("PYTHONPATH")]))
    return {**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": path}
