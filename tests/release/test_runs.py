"""The config files and checkpoints of a release still load, predict and resume."""

import dataclasses
from pathlib import Path

import pytest
import torch

from tests.release.support import assert_same_tensors
from tools.pin_release.interface import flatten

train = pytest.importorskip("ocnn.train", exc_type=ImportError)
runs = pytest.importorskip("tools.pin_release.runs")

both_tasks = pytest.mark.parametrize("name", ["segmentation", "classification"])
with_progress_records = pytest.mark.parametrize(
    "release", [Path(__file__).parent / "67cfb84"], ids=["67cfb84"]
)


def assert_same_config(config, released):
    current, released = flatten(dataclasses.asdict(config)), flatten(released)
    assert {key: current[key] for key in released} == released


def assert_same_scores(scores, released):
    assert {name: scores[name] for name in released} == pytest.approx(released, rel=1e-5)


@both_tasks
def test_config_files_and_pickled_configs_mean_the_same(enter_run, name):
    enter_run(name)
    expected = torch.load("expected.pt")
    config = train.load_config("config.yaml")
    assert_same_config(config, expected["config"])
    assert_same_config(train.load_config("run/config.yaml"), expected["stored config"])
    assert torch.load("config.pt", weights_only=False) == config


@both_tasks
def test_a_checkpoint_predicts_the_same(enter_run, name):
    enter_run(name)
    expected, got = torch.load("expected.pt"), runs.predictions()
    assert_same_tensors(got["outputs"], expected["outputs"])
    assert got["classes"] == expected["classes"]
    assert_same_scores(got["scores"], expected["scores"])


@both_tasks
def test_a_finished_run_is_recognised_and_scores_the_same(enter_run, name):
    enter_run(name)
    expected, before = torch.load("expected.pt"), Path("run/last.ckpt").read_bytes()
    task = train.train(train.load_config("config.yaml"))
    assert Path("run/last.ckpt").read_bytes() == before
    assert_same_scores(task.last_scores, expected["validation"])


def test_an_interrupted_run_resumes_to_the_weights_of_the_unbroken_one(enter_run):
    enter_run("interrupted")
    halfway, final = (torch.load(f"{run}/last.ckpt") for run in ("run", "../segmentation/run"))
    steps = []

    class Counting(train.Segmentation):
        def loss(self, batch):
            steps.append(self.global_step)
            return super().loss(batch)

    task = train.train(train.load_config("config.yaml"), Counting)
    # A run that started again would reach the same weights.
    assert steps == list(range(halfway["global_step"], final["global_step"]))
    assert_same_tensors(task.state_dict(), final["state_dict"], limit=1e-3)


@with_progress_records
@both_tasks
def test_a_job_resumes_from_its_progress_records(enter_run, name):
    enter_run(name)
    report = runs.resume_job()
    assert report.skipped == tuple(report.written) != ()
    assert_same_scores(report.scores, torch.load("expected.pt")["scores"])


@with_progress_records
def test_such_a_record_does_not_vouch_for_another_input_of_the_same_size(enter_run):
    enter_run("segmentation")
    source = Path("data/val/2.ply")
    source.write_bytes(Path("data/train/0.ply").read_bytes())
    assert "--overwrite" in runs.resume_job().failed[source]
