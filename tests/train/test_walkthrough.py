"""The commands of docs/walkthrough.md, as they stand there, on a small generated survey."""

import json
import shlex

import numpy as np
import pytest
import torch

import ocnn.io
from ocnn.cli import main
from ocnn.octree import Points
from ocnn.train._reports import save_curves
from tests.io.test_e57 import cartesian, write_e57
from tests.test_docs import blocks
from tests.train.support import GROUND, NOISE, ORIGIN, ROOF, intensity, scene, write_las

WATER, LOW_NOISE = 9, 7
# The only change to the page's commands: a network and a run that take a second on a CPU.
SMALL = ["model.channels=[8, 8]", "model.blocks=1", "train.device=cpu", "train.batch_size=2"]
SHORT = ["train.epochs=1", "train.samples_per_epoch=60", "train.ema_decay=0.5"]


def survey(seed, has_water=False):
    xyz, labels = scene(seed)
    labels[labels == NOISE] = LOW_NOISE
    if has_water:
        labels[(labels == GROUND) & (xyz[:, 0] < ORIGIN[0] + 3)] = WATER
    return xyz + np.array([20 * seed, 0, 0]), labels


def write_folders(root):
    for seed in range(5):
        site = "town" if seed < 3 else "valley"
        write_las(root / site / f"{seed}.laz", *survey(seed, has_water=site == "valley"))
    xyz, labels = survey(5)
    write_las(root / "incoming/air.laz", xyz, np.where(labels == LOW_NOISE, LOW_NOISE, 1))
    cloud = Points(torch.tensor(xyz - ORIGIN).float(), features=torch.tensor(intensity())[:, None])
    ocnn.io.write_points(root / "incoming/car.pcd", cloud, features=["intensity"])
    pose = {"translation": dict(zip("xyz", ORIGIN, strict=True))}
    points = cartesian(xyz - ORIGIN) | {"intensity": intensity()}
    write_e57(root / "incoming/tripod.e57", {"points": points, "pose": pose})


def test_the_commands_take_a_survey_to_its_delivery(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    # The other tests of training leave the curves out.
    monkeypatch.setattr("ocnn.train._run.logs.save_curves", save_curves)
    write_folders(tmp_path)
    lines = [line for block in blocks("walkthrough.md", "sh") for line in block[1].splitlines()]
    with pytest.warns(UserWarning) as caught:
        for line in lines:
            program, *arguments = shlex.split(line)
            assert program == "ocnn"
            main(arguments + (SMALL + SHORT) * (arguments[0] == "train"))
    said = [str(item.message) for item in caught if item.category is UserWarning]
    assert len(said) == 1 and f"[{WATER}]" in said[0]

    assert "Labelled 3 of 3 files" in capsys.readouterr().out
    for pattern in ("runs/town/curves.png", "report/confusion.png", "report/errors/*.png"):
        assert next(tmp_path.glob(pattern)).read_bytes().startswith(b"\x89PNG")
    assert "water" in json.loads((tmp_path / "valley_report/report.json").read_text())["classes"]
    xyz, truth = survey(5)
    for name, offset in (("air", 0), ("car", ORIGIN), ("tripod", 0)):
        fields = ocnn.io.read_fields(f"delivery/{name}.laz")
        np.testing.assert_allclose(np.c_[*map(fields.get, "xyz")] + offset, xyz, rtol=0, atol=0.006)
        labels, is_kept = fields["classification"], (truth == LOW_NOISE) & (name == "air")
        assert ((labels == LOW_NOISE) == is_kept).all()
        assert (np.isnan(fields["confidence"]) == is_kept).all()
        assert (labels[xyz[:, 2] > ORIGIN[2] + 3] == ROOF).mean() > 0.9
        assert (labels[xyz[:, 2] < ORIGIN[2] + 3] != ROOF).mean() > 0.9
