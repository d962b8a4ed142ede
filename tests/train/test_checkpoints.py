import pickle
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from ocnn.train import Segmentation, load_task, train
from ocnn.train._config import Config
from ocnn.train._run.checkpoints import AtomicCheckpointIO
from ocnn.train._run.folder import lock_folder
from ocnn.train._tasks.optimizer import build_optimizer
from tests.train.support import arguments, child_environment, configure


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_a_killed_run_resumes_to_the_same_weights(objects, classifier, tmp_path):
    command = [sys.executable, "-m", "tests.train.killed_run", *arguments(objects, tmp_path)]
    assert subprocess.run(command, env=child_environment()).returncode == -signal.SIGKILL
    assert torch.load(tmp_path / "last.ckpt", weights_only=True)["global_step"] == 24

    # A worker fetches ahead, before Lightning has told the sampler its epoch.
    resumed = train(configure(objects, tmp_path, "train.workers=1"))
    torch.testing.assert_close(resumed.state_dict(), classifier.state_dict(), rtol=0, atol=0)
    assert len(list(tmp_path.glob("logs/*/metrics.csv"))) == 2


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGTERM")
def test_a_terminated_run_fails_and_resumes_to_the_same_weights(scenes, tmp_path, device, request):
    class Terminated(Segmentation):
        def loss(self, batch):
            if self.global_step == 4:
                signal.raise_signal(signal.SIGTERM)
            return super().loss(batch)

    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    overrides = f"train.device={device}", "train.deterministic=true", "train.samples_per_epoch=6"
    with pytest.raises(SystemExit, match="143"):
        train(configure(scenes, tmp_path / "a", *overrides), Terminated)
    assert torch.load(tmp_path / "a" / "last.ckpt")["global_step"] == 3
    resumed, unbroken = (train(configure(scenes, tmp_path / name, *overrides)) for name in "ab")
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), rtol=0, atol=0)


def test_a_finished_run_is_only_validated(scenes, segmenter, checkpoint):
    before = checkpoint.read_bytes()
    assert train(configure(scenes, checkpoint.parent)).last_scores == segmenter.last_scores
    assert checkpoint.read_bytes() == before


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optimizer.lr=0.5", "optimizer.lr was 0.02, is 0.5"),
        ("data.classes={roof: [6, 7], ground: 2}", "data.classes was"),
    ],
)
def test_other_settings_do_not_take_over_a_run(scenes, checkpoint, override, message):
    with pytest.raises(ValueError, match=message):
        train(configure(scenes, checkpoint.parent, override))


def test_two_runs_cannot_share_a_folder(scenes, tmp_path):
    with lock_folder(tmp_path), pytest.raises(OSError, match="Another run is writing"):
        train(configure(scenes, tmp_path))


def test_a_diverged_epoch_does_not_replace_the_checkpoint(scenes, tmp_path):
    class Diverging(Segmentation):
        def loss(self, batch):
            return super().loss(batch) * (torch.nan if self.current_epoch else 1)

    with pytest.raises(FloatingPointError, match="nan in epoch 2"):
        train(configure(scenes, tmp_path, "train.samples_per_epoch=2"), Diverging)
    assert all(p.isfinite().all() for p in load_task(tmp_path / "last.ckpt").parameters())


def test_a_failed_write_leaves_the_old_checkpoint(tmp_path, monkeypatch):
    def fill_the_disk(checkpoint, file):
        file.write(b"half")
        raise OSError("No space left on device")

    AtomicCheckpointIO().save_checkpoint({"step": 1}, tmp_path / "last.ckpt")
    monkeypatch.setattr(torch, "save", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        AtomicCheckpointIO().save_checkpoint({"step": 2}, tmp_path / "last.ckpt")
    assert [torch.load(path) for path in tmp_path.iterdir()] == [{"step": 1}]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"weights": torch.ones(1)}, "is not a checkpoint written by"),
        ({"ocnn": {"version": 4}}, "version 4, and this ocnn reads versions up to 3"),
        ({"ocnn": {"version": 1}, "object": Path()}, "is not a checkpoint written by"),
    ],
)
def test_a_foreign_checkpoint_is_refused(tmp_path, content, message):
    torch.save(content, tmp_path / "other.ckpt")
    with pytest.raises(ValueError, match=message):
        load_task(tmp_path / "other.ckpt")


def test_a_truncated_checkpoint_is_refused(checkpoint, tmp_path):
    (tmp_path / "cut.ckpt").write_bytes(checkpoint.read_bytes()[:5000])
    with pytest.raises(ValueError, match=r"cut\.ckpt is damaged"):
        load_task(tmp_path / "cut.ckpt")


def test_a_task_with_its_own_channels_can_be_pickled(scenes):
    task = Segmentation(configure(scenes, "unused"))
    torch.testing.assert_close(pickle.loads(pickle.dumps(task)).state_dict(), task.state_dict())


def test_adamw_keeps_the_implementation_that_suits_its_device():
    model = torch.nn.Linear(2, 2)
    optimizer = build_optimizer(model, Config())
    optimizer.load_state_dict(torch.optim.AdamW(model.parameters(), 0.5, fused=True).state_dict())
    assert (optimizer.param_groups[0]["fused"], optimizer.param_groups[0]["lr"]) == (None, 0.5)


@pytest.mark.gpu
@pytest.mark.parametrize(("first", "second"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_a_run_resumes_on_another_device_in_float16(scenes, tmp_path, first, second):
    class Interrupted(Segmentation):
        def loss(self, batch):
            if self.current_epoch:
                raise InterruptedError
            return super().loss(batch)

    half = "train.precision=float16"
    with pytest.raises(InterruptedError):
        train(configure(scenes, tmp_path, half, f"train.device={first}"), Interrupted)
    task = train(configure(scenes, tmp_path, half, f"train.device={second}"))
    assert task.last_scores["miou"] > 80
