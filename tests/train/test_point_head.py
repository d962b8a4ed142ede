"""The head that gives each point of a voxel its own label."""

import numpy as np
import pytest
import torch

import ocnn.io
from ocnn.octree import Points
from ocnn.train import Segmentation, export, load_task, predict, train
from ocnn.train._tasks.network import WIDTH, head_input_names
from tests.tolerances import assert_close
from tests.train.support import ONE_STEP, ORIGIN, configure, write_las

LAYERS = (
    *("data.classes={soil: 2, moss: 3, grass: 4}", "data.ignore=[]", "data.fields=[]"),
    *("data.height_windows=[]", "augment.scale=0", "tiles.size=16", "train.epochs=1"),
)


def layers(seed, count=6000):
    """Three sheets that lie 0.15 apart on a gentle slope. A voxel is 1 wide."""
    rng = np.random.default_rng(seed)
    plan, layer = rng.uniform(0, 12, (count, 2)), rng.integers(3, size=count)
    z = 0.15 * layer + plan @ rng.uniform(-0.01, 0.01, 2) + rng.normal(0, 0.01, count)
    # A pole puts the middle of the cube, which is a face of voxels, well above the sheets.
    z[:2], layer[:2] = (0, 2.6), (0, 2)
    return np.c_[plan, z] + ORIGIN + [30 * seed, 0, 0], layer + 2


@pytest.fixture(scope="module")
def layered(scenes, tmp_path_factory):
    root = tmp_path_factory.mktemp("layers")
    for seed, split in enumerate(["train", "train", "train", "val"]):
        write_las(root / split / f"{seed}.las", *layers(seed))
    settings = f"data.root={root}", "model.head=point", "train.samples_per_epoch=160"
    with pytest.warns(UserWarning, match="detail is lost"):
        train(configure(scenes, root / "run", *LAYERS, *settings))
    return root


def test_thin_layers_within_a_voxel_are_told_apart(layered, tmp_path):
    predict(layered / "run", layered / "val", tmp_path, preview=False, device="cpu")
    xyz, truth = layers(3)
    assert (ocnn.io.read_fields(tmp_path / "3.las")["classification"] == truth).mean() > 0.95
    # Wherever the grid lies, the best label for each voxel gets far fewer right.
    for shift in np.arange(0, 1, 0.05):
        voxel = np.unique(np.floor(xyz + shift), axis=0, return_inverse=True)[1].ravel()
        counts = np.bincount(3 * voxel + truth - 2, minlength=3 * voxel.max() + 3).reshape(-1, 3)
        assert counts.max(1).sum() < 0.75 * len(truth)


def test_the_exported_head_gives_the_same_probabilities(layered, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    export(layered / "run", tmp_path / "model.onnx")
    task = load_task(layered / "run", "cpu")
    cloud = task.read_points(layered / "val/3.las")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (got,) = session.run(None, {"points": cloud.points.numpy()})
    assert_close(torch.from_numpy(got), task.probabilities(cloud), ("layers", torch.float32))


@pytest.mark.gpu
def test_a_gpu_labels_in_float16_unless_that_overflows(layered):
    on_cpu, task = (load_task(layered / "run", device) for device in ("cpu", "cuda"))
    cloud, dtypes = task.read_points(layered / "val/3.las"), []
    scores = task.model.point_head.scores
    scores.register_forward_hook(lambda layer, inputs, result: dtypes.append(result.dtype))
    expected = on_cpu.predict(cloud)
    assert (task.predict(cloud) == expected).float().mean() >= 0.999
    assert set(dtypes) == {torch.float16}
    for weights in scores.parameters():
        weights.data *= 2**24
    with torch.autocast("cuda", torch.bfloat16):  # As in a validation.
        assert (task.predict(cloud) == expected).float().mean() > 0.99
    assert dtypes[-1] == torch.bfloat16


def test_a_point_has_its_own_inputs_and_their_difference_from_its_voxel(scenes):
    task = Segmentation(configure(scenes, "unused", "model.head=point", "octree.features=NLF"))
    position = torch.tensor([[3.1, 4.2, 5.3], [3.5, 4.4, 5.9], [32.0, 0.0, 9.5]])
    up, features = torch.tensor([[0.0, 0, 1]] * 3), torch.tensor([[1.0, 2], [3, 8], [5, 5]])
    cloud = Points(position / 16 - 1, up, features)
    octree = task.build_octree(cloud)
    own = task.model.point_head.own_inputs(cloud, octree, octree.leaf_of_point)
    named = dict(zip(head_input_names(task.config)[WIDTH:], own.T.tolist(), strict=False))
    assert named["offset x"] == pytest.approx([-0.8, 0, 1], abs=1e-4)
    assert named["offset z less the voxel's"] == pytest.approx([-1.2, 1.2, 0], abs=1e-4)
    assert named["intensity"] == [1, 3, 5] and named["normal z"] == [1, 1, 1]
    assert named["height in 8 less the voxel's"] == [-12, 12, 0]


class Untrained(Segmentation):
    """It stays as it was started, statistics too."""

    def loss(self, batch):
        return 0 * sum(parameter.sum() for parameter in self.parameters())


@pytest.mark.parametrize("model", ["model.interp=nearest", "model.name=segnet model.stages=1"])
def test_fine_tuning_keeps_the_head_for_other_inputs_and_classes(scenes, tmp_path, model):
    common = "model.head=point", *model.split(), "optimizer.weight_decay=0", "train.epochs=1"
    first = train(configure(scenes, tmp_path / "first", *common))
    changes = "data.height_windows=[3, 8]", "data.classes={roof: 6, car: 7, ground: 2}"
    config = configure(scenes, tmp_path / "next", *common, *changes, f"train.init={tmp_path}/first")
    with pytest.warns(UserWarning, match="no training example"):
        tuned = train(config, Untrained)
    cloud = first.read_points(scenes / "val/2.laz")
    before, after = (task.probabilities(cloud).log() for task in (first, tuned))
    assert_close(after[:, 2] - after[:, 0], before[:, 0] - before[:, 1], ("layers", torch.float32))


def test_fine_tuning_keeps_the_network_under_another_head(scenes, segmenter, tmp_path, capsys):
    common = "optimizer.weight_decay=0", *ONE_STEP
    start = f"train.init={segmenter.config.output}/last.ckpt"
    headed = train(configure(scenes, tmp_path / "a", *common, "model.head=point", start), Untrained)
    plain = train(configure(scenes, tmp_path / "b", *common, f"train.init={tmp_path}/a"), Untrained)
    assert "model.head was voxel, is point" in capsys.readouterr().out
    for name, values in list(segmenter.model.state_dict().items())[:-2]:
        assert torch.equal(headed.model.body.state_dict()[name], values), name
        assert torch.equal(plain.model.state_dict()[name], values), name


def test_a_classifier_has_no_point_head(objects):
    with pytest.raises(ValueError, match="is for segmentation"):
        train(configure(objects, "unused", "model.head=point"))
