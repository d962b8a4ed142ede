import copy
import math

import numpy as np
import pytest
import torch

from ocnn.dataset import CollateBatch, Transform
from ocnn.octree import Points, merge_points
from tests.octree import oracle
from tests.octree.oracle import build, random_cloud
from tests.tolerances import assert_close

CONFIG = {
    "depth": 4,
    "full_depth": 2,
    "distort": True,
    "angle": [30, 0, 180],
    "interval": [7, 1, 1],
    "scale": 0.25,
    "uniform": False,
    "jitter": 0.1,
    "flip": [1.0, 0.0, 0.5],
    "location": "an entry of the configuration that is not for Transform",
}


def make_transform(**changes):
    return Transform(**CONFIG | changes)


def test_parameters_are_drawn_in_the_documented_order():
    angle, scale, jitter, flip = make_transform().rnd_parameters()
    torch.manual_seed(0)
    steps = torch.cat([torch.randint(-r, r + 1, (1,)) for r in (4, 0, 180)])
    assert_close(angle, torch.deg2rad(steps * torch.tensor([7.0, 1, 1])))
    assert_close(scale, 0.75 + 0.5 * torch.rand(3))
    assert flip == ("xz" if torch.rand(3)[2] < 0.5 else "x")
    assert_close(jitter, 0.2 * torch.rand(3) - 0.1)


def test_uniform_scales_and_numbers_for_all_axes():
    transform = make_transform(uniform=True, angle=0, interval=0, flip=1)
    angle, scale, _, flip = transform.rnd_parameters()
    assert not angle.any() and flip == "xyz"
    assert scale[0] == scale[1] == scale[2] != 1


def test_steps_are_flip_rotate_translate_scale_clip():
    class Fixed(Transform):
        def rnd_parameters(self):
            return [0, 0, math.pi / 2], [0.5, 0.5, 0.5], [0.1, 0, 0], "x"

    xyz = np.array([[0.4, 0.2, 0.6], [0, 0, 2]])
    sample = {"points": xyz, "normals": np.eye(3)[:2], "label": 3}
    output = Fixed(**CONFIG, orient_normal="y")(sample, 0)
    assert set(output) == {"points", "inbox_mask", "octree", "label"}
    assert output["inbox_mask"].tolist() == [True, False]
    assert_close(output["points"].points, torch.from_numpy(np.array([[-0.05, -0.2, 0.3]])))
    assert_close(output["points"].normals, torch.tensor([[0.0, 1, 0]]))
    oracle.assert_same_levels(output["octree"], build(output["points"]))


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy, Points])
def test_a_sample_kept_in_memory_is_the_same_in_every_epoch(wrap):
    xyz = random_cloud().points.numpy()
    sample, before = {"points": wrap(xyz)}, xyz.copy()
    outputs = []
    for _ in range(2):
        torch.manual_seed(0)
        outputs.append(make_transform()(sample, 0)["points"].points)
    assert torch.equal(*outputs)
    assert list(sample) == ["points"] and (xyz == before).all()


def test_a_subclass_may_call_transform_alone_on_labelled_points():
    cloud = Points(torch.tensor([[0.0, 0, 0], [5, 0, 0]]), labels=torch.tensor([7, 8]))
    output = make_transform(distort=False).transform({"points": cloud}, 0)
    assert output["points"] is cloud and cloud.labels.tolist() == [[7]]


def test_points_are_not_lost_in_silence():
    with pytest.raises(ValueError, match="sample 7 has NaN"):
        make_transform()({"points": np.full((2, 3), np.nan)}, 7)
    in_metres = np.arange(60.0).reshape(20, 3) / 4
    for distort in (False, True):
        with pytest.raises(ValueError, match=r"of the 20 points of sample 7 .*centralize_scale"):
            make_transform(distort=distort)({"points": in_metres}, 7)
    with pytest.warns(UserWarning, match="the augmentation moved all 2 points of sample 7"):
        make_transform(jitter=1e6)({"points": np.zeros((2, 3))}, 7)
    with pytest.raises(ValueError, match="needs the key 'points'"):
        make_transform()({"xyz": np.zeros((2, 3))}, 7)


@pytest.mark.parametrize("changes", [{"angle": [1, 2]}, {"interval": 0}, {"angle": -5}])
def test_bad_angles_are_refused(changes):
    with pytest.raises(ValueError, match="angle must be"):
        make_transform(**changes).rnd_parameters()


@pytest.mark.parametrize("workers", [0, 1])
def test_a_data_loader_gives_merged_batches(workers):
    clouds = [random_cloud(30), random_cloud(10)]
    samples = [
        {"octree_in": build(cloud), "points": cloud, "num_points": cloud.npt, "label": i}
        for i, cloud in enumerate(clouds)
    ]
    collate = CollateBatch(merge_points=True)
    (batch,) = torch.utils.data.DataLoader(samples, 2, num_workers=workers, collate_fn=collate)
    oracle.assert_same_levels(batch["octree_in"], build(merge_points(clouds)))
    assert batch["octree_in"].neighs[4].tolist() == oracle.expected_table(batch["octree_in"], 4)
    assert batch["points"].batch_npt.tolist() == batch["num_points"] == [30, 10]
    assert batch["label"].tolist() == [0, 1]
    assert CollateBatch()(samples)["points"] == clouds


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"label": [1, 2], "label_weight": [0.5, 0.25]}, [1, 2]),
        ({"labels": [1, 2], "label_weight": [0.5, 0.25]}, [1, 2]),
        ({"label": [np.int64(1), torch.tensor(2)]}, [1, 2]),
        ({"label": [np.array([1, 2]), np.array([3, 4])]}, [[1, 2], [3, 4]]),
        ({"label": [torch.tensor([1]), torch.tensor([2, 3])]}, [1, 2, 3]),
    ],
)
def test_labels_become_one_tensor(columns, expected):
    samples = [{key: values[i] for key, values in columns.items()} for i in range(2)]
    before = copy.deepcopy(samples)
    batch = CollateBatch()(samples)
    assert batch["label"].tolist() == expected
    assert all(batch[key] == values for key, values in columns.items() if key != "label")
    assert repr(samples) == repr(before)


def test_values_that_only_sound_mergeable_stay_lists():
    sample = {"label": "chair", "octree_file": "chair.pt"}
    assert CollateBatch()([sample]) == {"label": ["chair"], "octree_file": ["chair.pt"]}


@pytest.mark.parametrize(
    ("batch", "error", "message"),
    [
        ([], ValueError, "empty list"),
        ([(1, 2)], TypeError, "list of dicts"),
        ([{"a": 1}, {"a": 1, "b": 2}], ValueError, "same keys"),
        ([{"label": 1}, {"label": [1, 2]}], ValueError, "first dimension"),
    ],
)
def test_bad_batches_are_refused(batch, error, message):
    with pytest.raises(error, match=message):
        CollateBatch()(batch)
