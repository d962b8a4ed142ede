import csv
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from ocnn.octree import Points, merge_points
from ocnn.train import Classification, Config, Segmentation, Task, load_task, main, prepare, train
from ocnn.train._config import OptimizerConfig, TrainConfig
from ocnn.train._reports.scores import Confusion, format_scores
from ocnn.train._tasks.optimizer import build_schedule
from tests.train.support import NOISE, ONE_STEP, configure, scene, write_las, write_objects


def test_segmentation_learns(segmenter):
    assert segmenter.last_scores["miou"] > 85


def test_classification_learns(classifier):
    assert list(classifier.config.data.classes) == ["pole", "slab"]
    assert classifier.last_scores["accuracy"] == 100


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bfloat16", "float16", "float32"])
def test_a_model_trained_on_a_gpu_also_predicts_on_a_cpu(scenes, tmp_path, precision):
    # The wrong labels allow 91.8. In a shorter run, rounding decides whether a seed gets there.
    settings = "train.device=cuda", f"train.precision={precision}", "train.epochs=6"
    settings += "train.batch_size=4", "train.samples_per_epoch=64"
    assert train(configure(scenes, tmp_path, *settings)).last_scores["miou"] > 90
    cloud = Points(torch.from_numpy(scene(9)[0]), features=torch.full((600, 1), 50.0))
    cpu, gpu = (load_task(tmp_path / "last.ckpt", d).predict(cloud, 2) for d in ("cpu", "cuda"))
    assert (cpu == gpu).float().mean() > 0.98


def test_both_logs_hold_the_loss_and_each_class(segmenter):
    logs = Path(segmenter.config.output, "logs", "version_0")
    with (logs / "metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    board = EventAccumulator(str(logs)).Reload()
    for name, value in segmenter.last_scores.items():
        assert [float(row[f"val/{name}"]) for row in rows if row[f"val/{name}"]][-1] == value
        assert board.Scalars(f"val/{name}")[-1].value == pytest.approx(value)
    first, second = board.Scalars("train/loss")
    assert (first.step, second.step) == (12, 24)
    assert first.value > second.value


def test_the_last_epoch_is_validated_and_saved_whatever_the_intervals(scenes, tmp_path):
    overrides = "train.epochs=3", "train.validate_every=2", "train.checkpoint_every=2"
    train(configure(scenes, tmp_path, *ONE_STEP, *overrides))
    board = EventAccumulator(str(tmp_path / "logs" / "version_0")).Reload()
    assert [event.step for event in board.Scalars("val/miou")] == [2, 3]
    assert torch.load(tmp_path / "last.ckpt", weights_only=True)["global_step"] == 3


def test_training_needs_no_validation_set(scenes, tmp_path):
    assert train(configure(scenes, tmp_path, *ONE_STEP, "data.val=[]")).last_scores == {}
    assert (tmp_path / "last.ckpt").exists()


@pytest.mark.parametrize(
    ("task_type", "overrides", "rows"),
    [
        (Classification, "model.name=lenet model.stages=1 octree.nempty=false", 2),
        (Classification, "model.name=hrnet octree.depth=4", 2),
        (Segmentation, "model.name=segnet model.stages=2 model.interp=linear", 100),
        (Segmentation, "model.channels=[4,4,4] octree.nempty=false", 100),
    ],
)
def test_each_model_takes_normals_and_gives_a_score_for_each_class(
    objects, task_type, overrides, rows
):
    common = "task=", "octree.features=ND", "data.classes={a: 0, b: 1, c: 2}"
    task = task_type(configure(objects, "unused", *common, *overrides.split()))
    cloud = prepare(Points(torch.rand(50, 3), torch.randn(50, 3)), task.config, False)
    assert task(merge_points([cloud, cloud])).shape == (rows, 3)


def test_splits_may_hold_the_class_folders(tmp_path):
    root = write_objects(tmp_path, "{split}/{name}")
    (root / "train" / "pole" / "._0.npy").write_bytes(b"left by a file manager")
    train_set, val_set = Classification(configure(root, "unused")).datasets()
    assert [label for _, label in train_set] == [0] * 4 + [1] * 4
    assert len(val_set) == 6


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.root=", "data.root is not set"),
        ("data.root=no-such-folder", "not a folder"),
        ("data.val=vall", "Did you mean 'val'"),
        ("data.val=train", "in both data.train and data.val"),
        ("data.fields=intensty", r"0\.laz: no field 'intensty'"),
        ("data.ignore=[]", r"0\.laz has labels that the config does not list: \[64\]"),
        ("data.classes={ground: 2}", "at least two classes"),
        ("octree.features=NF", "no field 'nx'"),
        ("model.name=resnet", "model.name cannot be 'resnet'"),
        ("model.channels=[4,4,4,4,4,4]", "octree.depth of at least 6"),
        ("task=segmentaton", "Did you mean 'segmentation'"),
    ],
)
def test_a_fault_is_found_before_anything_is_written(scenes, tmp_path, override, message):
    with pytest.raises((ValueError, OSError), match=message):
        train(configure(scenes, tmp_path / "run", override))
    assert not (tmp_path / "run").exists()


def test_a_damaged_validation_file_is_found_before_training(scenes, tmp_path):
    root = Path(shutil.copytree(scenes, tmp_path / "data"))
    (root / "val" / "4.laz").write_bytes((scenes / "val" / "4.laz").read_bytes()[:900])
    with pytest.raises(ValueError, match=r"4\.laz"):
        Segmentation(configure(root, "unused")).datasets()


def test_a_constant_input_and_an_absent_class_are_pointed_out(scenes):
    overrides = "data.fields=user_data", "data.classes={ground: 2, roof: 6, water: 9}"
    with pytest.warns(match="never vary.*user_data"), pytest.warns(match="example.*water"):
        Segmentation(configure(scenes, "unused", *overrides)).datasets()


def test_rare_classes_weigh_more(scenes):
    task = Segmentation(configure(scenes, "unused", "train.class_balance=0.5"))
    task.datasets()
    counts = np.bincount(np.concatenate([scene(0)[1], scene(1)[1]]))
    ratio = task.class_weights[1] / task.class_weights[0]
    assert ratio == pytest.approx((counts[2] / counts[6]) ** 0.5)


def test_a_batch_of_ignored_points_has_no_loss(scenes, tmp_path):
    root = Path(shutil.copytree(scenes, tmp_path / "data"))
    write_las(root / "train" / "0.laz", scene(0)[0], np.full(600, NOISE))
    task = Segmentation(configure(root, "unused", "tiles.draw=files"))
    assert task.loss(merge_points([task.datasets()[0][0]])) == 0


def test_scores_are_those_of_the_confusion_matrix():
    confusion = Confusion(["a", "b", "absent"])
    confusion.add(torch.tensor([0, 0, 1, 1, 2, 0]), torch.tensor([0, 0, 0, 1, 1, -1]))
    assert confusion.scores() == pytest.approx(
        {"accuracy": 60, "mean_accuracy": 175 / 3, "miou": 50, "iou/a": 200 / 3, "iou/b": 100 / 3}
    )


def test_a_class_name_cannot_drive_the_terminal():
    assert format_scores({"\x1b[2Jforêt": 1}).split() == ["\\x1b[2Jforêt", "1.00"]


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ({"schedule": "step", "milestones": [1]}, [1, 1, 0.1, 0.1]),
        ({"schedule": "poly"}, [1, 0.75**0.9, 0.5**0.9, 0.25**0.9]),
        ({"schedule": "cosine", "warmup": 0.5}, [0.5, 1, 1, 0.5]),
        ({"schedule": "constant"}, [1, 1, 1, 1]),
    ],
)
def test_schedules(settings, rates):
    config = Config(optimizer=OptimizerConfig(**settings), train=TrainConfig(epochs=2))
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    schedule = build_schedule(optimizer, config, steps=4)
    for rate in rates:
        assert schedule.get_last_lr() == pytest.approx([rate])
        optimizer.step()
        schedule.step()


@dataclass
class LineConfig(Config):
    slope: float = 1.0


class Line(Task):
    name, schema = "line", LineConfig

    def __init__(self, config):
        super().__init__(config)
        self.slope = torch.nn.Parameter(torch.zeros(()))

    def datasets(self):
        samples = [(x, self.config.slope * x) for x in torch.linspace(-1, 1, 8)]
        return samples, samples

    def loss(self, batch):
        return (self.slope * batch[0] - batch[1]).square().mean()

    def evaluate(self, batch):
        self.error = float(self.loss(batch))

    def scores(self):
        return {"error": self.error}


def test_a_script_can_bring_its_own_task_and_keys(tmp_path, capsys):
    (tmp_path / "line.yaml").write_text(
        "optimizer: {name: sgd, lr: 1, momentum: 0, weight_decay: 0}"
    )
    main(Line, [str(tmp_path / "line.yaml"), f"output={tmp_path}", "slope=3", "train.epochs=8"])
    task = load_task(tmp_path / "last.ckpt", "cpu", Line)
    assert task.slope.item() == pytest.approx(3, abs=0.01)
    assert "error     0.00" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="Did you mean 'slope'"):
        main(Line, [str(tmp_path / "line.yaml"), "slop=3"])


@pytest.mark.parametrize(
    "overrides",
    [
        ["data.fields=[Classification]"],
        ["data.fields=[labels]"],
        ["data.fields=[scalar_Kind]", "data.label_field=kind"],
    ],
)
def test_the_labels_are_refused_as_input_in_any_spelling(scenes, tmp_path, overrides):
    with pytest.raises(ValueError, match="would give the network the answer"):
        train(configure(scenes, tmp_path, *overrides))


def test_a_batch_that_no_octree_holds_is_refused(scenes, objects, tmp_path):
    for root in (scenes, objects):
        with pytest.raises(ValueError, match=r"train\.batch_size must be at most 32,768"):
            train(configure(root, tmp_path, "train.batch_size=32769"))


def test_a_lone_process_writes_logs_whatever_rank_a_scheduler_gave_it(
    scenes, tmp_path, monkeypatch
):
    # Lightning sets this from SLURM_PROCID when it is imported.
    monkeypatch.setattr("lightning.pytorch.utilities.rank_zero_only.rank", 1)
    train(configure(scenes, tmp_path, *ONE_STEP, "data.val=[]"))
    assert (tmp_path / "logs" / "version_0" / "metrics.csv").exists()
