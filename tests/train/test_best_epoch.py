"""best.ckpt, the curves, and a run's folder in place of a checkpoint."""

import shutil

import pytest
import torch
from matplotlib.image import imread

from ocnn.train import Task, load_config, load_task, train
from ocnn.train._reports import save_curves
from ocnn.train._run.logs import read_curves

SCORES = [1.0, 5.0, 2.0, 4.0]


class Scripted(Task):
    """Has one weight, which moves in every step, and the scores of `SCORES`."""

    name, ranked_by, stops_in = "scripted", "score", None

    def __init__(self, config):
        super().__init__(config)
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.history = []

    def datasets(self):
        return [0.0], [0.0]

    def loss(self, batch):
        if self.current_epoch == self.stops_in:
            raise InterruptedError
        return -self.weight

    def evaluate(self, batch):
        self.history.append(float(self.weight))

    def scores(self):
        return {"score": SCORES[self.current_epoch]}


def scripted(folder, *overrides):
    (folder / "a.yaml").write_text("train: {epochs: 4, device: cpu, progress_bar: false}")
    return load_config(folder / "a.yaml", [f"output={folder}", *overrides])


def test_a_folder_stands_for_its_best_epoch_or_else_its_last(tmp_path, capsys):
    history = train(scripted(tmp_path, "train.checkpoint_every=4"), Scripted).history
    assert "Best score: 5.00 after epoch 2" in capsys.readouterr().out
    assert load_task(tmp_path, "cpu", Scripted).weight.item() == history[1] != history[3]
    (tmp_path / "best.ckpt").unlink()
    assert load_task(tmp_path, "cpu", Scripted).weight.item() == history[3]
    with pytest.raises(FileNotFoundError, match=r"holds no best\.ckpt or last\.ckpt"):
        load_task(tmp_path / "logs")


def test_the_best_epoch_and_the_curves_outlast_a_restart(tmp_path, monkeypatch):
    monkeypatch.setattr("ocnn.train._run.logs.save_curves", save_curves)
    config = scripted(tmp_path, "train.checkpoint_every=2")
    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(Scripted, "stops_in", 3)
        train(config, Scripted)
    best = (tmp_path / "best.ckpt").read_bytes()
    assert imread(tmp_path / "curves.png").std() > 0
    train(config, Scripted)
    assert (tmp_path / "best.ckpt").read_bytes() == best
    assert read_curves(tmp_path)["val/score"] == dict(enumerate(SCORES, start=1))


def test_the_best_of_another_run_is_neither_lost_nor_resumed(checkpoint, tmp_path):
    other = shutil.copy(checkpoint.with_name("best.ckpt"), tmp_path / "best.ckpt").read_bytes()
    with pytest.warns(match="not of this run"):
        train(scripted(tmp_path, "train.epochs=1"), Scripted)
    assert (tmp_path / "best.1.ckpt").read_bytes() == other
    shutil.copy(tmp_path / "best.ckpt", tmp_path / "last.ckpt")
    with pytest.raises(ValueError, match="no state of the optimiser"):
        train(scripted(tmp_path, "train.epochs=1"), Scripted)
