"""Small training runs on generated clouds: their data, configs, checkpoints and predictions."""

import contextlib
import csv
import dataclasses
import json
import os
import shutil
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import ocnn.io
from ocnn import train
from ocnn.octree import Points, merge_points
from tools.pin_release.objects import make_compressible, tensors_in

_ORIGIN = torch.tensor([500_000.0, 4_000_000.0, 30.0], dtype=torch.float64)

_SEGMENTATION = """\
task: segmentation
output: run
data:
  root: data
  fields: [intensity]
  height_windows: [4, 16]
  classes: {ground: 2, roof: [6, 7]}
  ignore: 64
octree: {depth: 5, voxel_size: 1}
tiles: {crop: 12, size: 10, margin: 3}
augment: {rotate: [0, 0, 180], flip: xy, scale: 0.1}
model: {channels: [4, 4], blocks: 1}
optimizer: {lr: 0.02}
train: {epochs: 8, samples_per_epoch: 8, batch_size: 2, device: cpu, workers: 0,
        class_balance: 0.5, progress_bar: false}
"""

_CLASSIFICATION = """\
task: classification
output: run
data: {root: data}
octree: {depth: 3, features: LP}
augment: {rotate: [0, 0, 180]}
model: {stages: 2, blocks: 1}
optimizer: {name: sgd, lr: 0.002}
train: {epochs: 4, samples_per_epoch: 32, batch_size: 4, device: cpu, workers: 0,
        progress_bar: false}
"""


class _MostlyFrozen(train.Classification):
    """Large weights keep a repeating pattern, since the smallest classifier has megabytes."""

    def __init__(self, config: train.Config) -> None:
        super().__init__(config)
        for parameter in self.parameters():
            if parameter.numel() > 1024:
                make_compressible(parameter.requires_grad_(False))


class _Interrupted(train.Segmentation):
    def on_train_epoch_start(self) -> None:
        if self.current_epoch == self.config.train.epochs // 2:
            raise InterruptedError
        super().on_train_epoch_start()


def write() -> None:
    """Writes a folder for each run into the working directory. Its config's paths are relative."""
    _write_scenes(Path("segmentation"))
    _write_objects(Path("classification"))
    shutil.copytree("segmentation", "interrupted")
    with contextlib.chdir("interrupted"), contextlib.suppress(InterruptedError):
        train.train(train.load_config("config.yaml"), _Interrupted)
    for name, task_type in (("segmentation", None), ("classification", _MostlyFrozen)):
        with contextlib.chdir(name):
            config = train.load_config("config.yaml")
            torch.save(config, "config.pt")
            expected: dict[str, Any] = {"config": dataclasses.asdict(config)}
            task = train.train(config, task_type)
            expected["stored config"] = dataclasses.asdict(task.config)
            expected["validation"] = task.last_scores
            torch.save(expected | predictions(), "expected.pt")
            shutil.rmtree("predicted")
            resume_job()
    for run in Path().glob("*/run"):
        shutil.rmtree(run / "logs")
        (run / ".lock").unlink(missing_ok=True)


def predictions() -> dict[str, Any]:
    """What the checkpoint of the run in the working directory makes of its validation files."""
    files = sorted(Path("data/val").rglob("*.ply"))
    task = train.load_task("run/last.ckpt", "cpu")
    clouds = train.Clouds(files, task.config)
    batch = merge_points(train.prepare(clouds[i], task.config, False) for i in range(len(clouds)))
    with torch.no_grad():
        outputs: dict[str, Any] = {"logits": task(batch)}

    report = train.predict("run/last.ckpt", files, "predicted", device="cpu", preview=False)
    assert not report.failed, report.failed
    written = [report.written[file] for file in files]
    classes = []
    if isinstance(task, train.Classification):
        with written[0].open(encoding="utf-8") as table:
            classes = [row["class"] for row in csv.DictReader(table)]
    else:
        outputs["labels"] = [ocnn.io.read_points(path, labels="label").labels for path in written]
    return {"outputs": tensors_in(outputs), "classes": classes, "scores": report.scores}


def resume_job() -> Any:
    """Labels the validation files into a folder that keeps its progress records."""
    files = sorted(Path("data/val").rglob("*.ply"))
    for file in files:
        os.utime(file, (0, 0))  # An archive does not keep the dates.
    return train.predict(
        "run/last.ckpt", files, "resumable", device="cpu", preview=False, resume=True
    )


def evaluation_report() -> dict[str, Any]:
    """The report.json of the run in the working directory."""
    train.evaluate("run/last.ckpt", output="report", device="cpu")
    return json.loads(Path("report/report.json").read_bytes())


def onnx_description() -> dict[str, Any]:
    """What a program can learn from the ONNX file of that run: its metadata, inputs and output."""
    import onnxruntime

    train.export("run/last.ckpt", "model.onnx")
    session = onnxruntime.InferenceSession("model.onnx", providers=["CPUExecutionProvider"])
    metadata = session.get_modelmeta().custom_metadata_map
    return {
        "metadata": {key: json.loads(metadata[key]) for key in sorted(metadata)},
        "inputs": [[value.name, value.type, value.shape] for value in session.get_inputs()],
        "outputs": [[value.name, value.type, value.shape] for value in session.get_outputs()],
    }


def _write_cloud(path: Path, xyz: Tensor, **fields: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    names = ["intensity"] if "features" in fields else None
    ocnn.io.write_points(path, Points(xyz + _ORIGIN, **fields), features=names)


def _write_scenes(folder: Path) -> None:
    """Flat ground, with a brighter roof above a part of it."""
    for index, split in enumerate(["train", "train", "val"]):
        xyz = torch.rand(300, 3) * torch.tensor([16, 16, 0.2])
        roof = ((xyz[:, :2] - 5 - 3 * index).abs() < 4).all(1, keepdim=True)
        xyz[:, 2:] += 4 * roof
        labels = torch.where(roof, 6, 2)
        # Wrong labels keep the scores below 100, and 64 is ignored.
        labels[:10], labels[-5:] = 7, 64
        intensity = 100 + 20 * roof + 10 * torch.randn(300, 1)
        path = folder / "data" / split / f"{index}.ply"
        _write_cloud(path, xyz, features=intensity, labels=labels)
    (folder / "config.yaml").write_text(_SEGMENTATION, encoding="utf-8")


def _write_objects(folder: Path) -> None:
    for name, size in (("pole", [0.3, 0.3, 5]), ("slab", [4, 4, 0.2])):
        for index, split in enumerate(["train", "train", "val", "val"]):
            path = folder / "data" / split / name / f"{index}.ply"
            _write_cloud(path, torch.rand(30, 3) * torch.tensor(size))
    (folder / "config.yaml").write_text(_CLASSIFICATION, encoding="utf-8")
