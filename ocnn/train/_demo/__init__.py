"""`ocnn demo`: generates scenes, trains a UNet on them, and draws its prediction for a new one."""

import tempfile
from pathlib import Path

import numpy as np
import torch

from ocnn._support import check_replaceable, printable, sparing_others
from ocnn.octree import Points
from ocnn.train._config import load_config
from ocnn.train._demo.scenes import CLASSES, make_scene
from ocnn.train._reports import save_preview
from ocnn.train._run import train
from ocnn.train._tasks import LAST_NAME, load_task

_SCENES = {"train": 32, "val": 4}


def run_demo(picture: Path, overrides: list[str], overwrite: bool = False) -> None:
    if picture.suffix.lower() != ".png" or picture.is_dir():
        raise ValueError(f"The picture is a PNG file, so {picture} cannot be its name.")
    if not overwrite:
        check_replaceable(picture)
    picture.parent.mkdir(parents=True, exist_ok=True)
    config = load_config(Path(__file__).with_name("demo.yaml"), overrides)
    config.data.classes = {name: [index] for index, name in enumerate(CLASSES)}
    config.data.train, config.data.val = ["train"], ["val"]
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        config.data.root = config.output = folder
        for split, count in _SCENES.items():
            Path(folder, split).mkdir()
            for number in range(count):
                points, labels = make_scene(rng)
                np.savez(Path(folder, split, f"{number}.npz"), points=points, labels=labels)
        scores = train(config).last_scores
        task = load_task(Path(folder, LAST_NAME), config.train.device)

    xyz, truth = map(torch.from_numpy, make_scene(rng))
    panels = {"truth": truth, "prediction": task.predict(Points(xyz))}
    with sparing_others(overwrite):
        save_preview(picture, xyz, panels, CLASSES)
    print(f"mIoU on {_SCENES['val']} unseen scenes: {scores['miou']:.1f}")
    print(f"Truth beside prediction: {printable(picture)}")
