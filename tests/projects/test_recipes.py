"""Every shipped recipe trains for two steps on its own layout, with its own model."""

import math
import re
import runpy
import sys

import part_segmentation
import prepare
import pytest
import reconstruct
import torch
from shape_task import decoding_loss, leaf_iou, surface_points
from torch.testing import assert_close

from ocnn.io import read_fields, read_points, write_points
from ocnn.octree import Octree, Points, merge_points
from ocnn.train import load_config, load_task, predict, train
from tests.projects import raw_layouts
from tests.projects.raw_layouts import PROJECTS

BRIEF = [
    *("train.epochs=1", "train.batch_size=2", "train.samples_per_epoch=4"),
    *("train.device=cpu", "train.progress_bar=false"),
]
# The standard UNet's checkpoint would take longer to write than these steps take to run.
NARROW = ["model.channels=[8,8,8]", "model.blocks=1"]

pytestmark = pytest.mark.filterwarnings("ignore:Found no training example")


def arguments(tmp_path, config, layout, *overrides):
    root = tmp_path / "raw"
    getattr(raw_layouts, layout)(root)
    if layout in prepare.LAYOUTS:
        prepare.main([layout, str(root), str(root := tmp_path / "data")])
    path = str(PROJECTS / "configs" / f"{config}.yaml")
    return [path, f"data.root={root}", f"output={tmp_path / 'run'}", *BRIEF, *overrides]


def trained(*args):
    path, *overrides = arguments(*args)
    task = train(load_config(path, overrides))
    assert task.global_step == 2
    return task


@pytest.mark.parametrize("model", ["lenet", "hrnet"])
def test_modelnet40(tmp_path, model):
    task = trained(tmp_path, f"modelnet40_{model}", "modelnet40")
    assert type(task.model).__name__.lower() == model
    assert {"iou/bench", "iou/cone"} <= task.last_scores.keys()


def test_scannet(tmp_path):
    task = trained(tmp_path, "scannet", "scannet", *NARROW)
    assert [name for name in task.last_scores if "/" in name] == ["iou/wall", "iou/floor"]
    raw_ids = {ids[0] for ids in task.config.data.classes.values()}
    assert raw_ids == {*range(1, 13), 14, 16, 24, 28, 33, 34, 36, 39}
    report = predict(
        tmp_path / "run/last.ckpt", [tmp_path / "data/test"], tmp_path / "out", votes=2
    )
    labels = read_fields(*report.written.values())["label"]
    assert len(labels) == 64 and set(labels) <= raw_ids


def test_semantic_kitti(tmp_path):
    task = trained(tmp_path, "semantic_kitti", "semantic_kitti", *NARROW)
    assert len(task.config.data.classes) == 19 and task.config.octree.side == 200
    assert [name for name in task.last_scores if "/" in name] == ["iou/road", "iou/car"]
    predict(tmp_path / "run/last.ckpt", [tmp_path / "raw/11/velodyne"], tmp_path / "out")
    assert (tmp_path / "out/000000.label").stat().st_size == 4 * 60


@pytest.mark.parametrize("model", [[], ["model.name=unet", *NARROW]], ids=["segnet", "unet"])
def test_shapenet_part(tmp_path, capsys, model):
    args = arguments(tmp_path, "shapenet_part", "shapenet_part", *model)
    part_segmentation.main([*args, "--only", "bag", "mug"])
    rows = [line.rsplit(maxsplit=1) for line in capsys.readouterr().out.splitlines()[-4:]]
    scores = {name: float(value) for name, value in rows}
    bag, mug = scores["bag"], scores["mug"]
    assert scores["category mIoU"] == pytest.approx((bag + mug) / 2, abs=0.011)
    assert scores["instance mIoU"] == pytest.approx((bag + 2 * mug) / 3, abs=0.011)
    assert list(load_task(tmp_path / "run/mug/last.ckpt").config.data.classes) == [
        "part 0",
        "part 1",
    ]


def test_each_category_has_its_own_schedule():
    path = PROJECTS / "configs/shapenet_part.yaml"
    config = part_segmentation.category_config(path, ["data.root=x"], "motorbike")
    assert (config.train.epochs, config.optimizer.milestones) == (1200, [300, 600])
    assert len(config.data.classes) == 6


def test_a_shapes_iou_averages_only_the_parts_that_it_has():
    truth, predicted = torch.tensor([[0, 0, 1, 1], [0, 2, 1, 1]])
    assert part_segmentation.shape_iou(predicted, truth) == 75


@pytest.mark.parametrize(
    ("task", "source"),
    [("autoencoder", "test/02691156/m2.ply"), ("completion", "scans/chair/s0.ply")],
)
def test_the_generative_scripts(tmp_path, monkeypatch, capsys, task, source):
    # An untrained decoder may fill its whole cube, which is too much for a CPU at depth 6.
    coarse = ["octree.depth=4", "octree.voxel_size=null"]
    monkeypatch.setattr(sys, "argv", [task, *arguments(tmp_path, task, task, *coarse)])
    runpy.run_path(str(PROJECTS / f"{task}.py"), run_name="__main__")
    assert 0 <= float(re.search(r"leaf_iou +(\S+)", capsys.readouterr().out)[1]) <= 100

    source, checkpoint = tmp_path / "data" / source, str(tmp_path / "run/last.ckpt")
    with pytest.raises(SystemExit, match=r"absent\.ply"):
        reconstruct.main([task, checkpoint, "absent.ply", str(source), "-o", str(tmp_path)])
    low, high = read_points(source).bbox()
    surface = read_points(tmp_path / source.name, normals=True)
    assert surface.npt and ((surface.points - (low + high) / 2).abs() < (high - low).max()).all()
    with pytest.raises(SystemExit):
        reconstruct.main([task, checkpoint, str(source), "-o", str(source.parent)])
    assert "would replace an input" in capsys.readouterr().err


@pytest.mark.parametrize("name", reconstruct.TASKS)
def test_a_decoder_learns_a_sphere(tmp_path, name):
    for seed, split in enumerate(["train", "test"]):
        write_points(tmp_path / split / "ball.ply", Points(*raw_layouts.ball(seed, count=2000)))
    overrides = [f"data.root={tmp_path}", f"output={tmp_path / 'run'}", *BRIEF, "octree.depth=3"]
    overrides += ["train.samples_per_epoch=60", "optimizer.lr=0.003"]
    task_type = reconstruct.TASKS[name]
    config = load_config(PROJECTS / f"configs/{name}.yaml", overrides, task_type.schema)
    config.octree.voxel_size = None
    task = train(config, task_type)
    # Batch norm's running statistics need hundreds of steps, so the batch's own are used.
    surface = task.train().reconstruct(Points(*raw_layouts.ball(2, count=2000)))
    radii = surface.points.norm(dim=1)
    assert surface.npt > 100 and (radii - 0.4).abs().mean() < 0.02
    assert (surface.normals * surface.points / radii[:, None]).sum(1).mean() > 0.9


def test_a_shape_that_the_cube_would_cut_is_refused(tmp_path):
    path, *overrides = arguments(tmp_path, "autoencoder", "autoencoder", "octree.depth=4")
    with pytest.raises(ValueError, match=r"m\d\.ply is 0\.\d+ wide, and the octree spans 0\.25"):
        train(load_config(path, overrides), reconstruct.TASKS["autoencoder"])


def built(*clouds):
    octree = Octree(4, batch_size=len(clouds))
    octree.build_octree(merge_points(clouds))
    return octree


def test_the_loss_of_a_perfect_and_of_an_undecided_decoder():
    target = built(Points(*raw_layouts.ball(0)))
    signal = target.get_input_feature("ND", nempty=True)
    masks = {depth: target.nempty_mask(depth) for depth in (2, 3, 4)}
    sure = {depth: 50.0 * torch.stack([~mask, mask], 1) for depth, mask in masks.items()}
    assert decoding_loss({"logits": sure, "signal": signal}, target) == pytest.approx(0, abs=1e-6)
    undecided = {"logits": {d: 0 * v for d, v in sure.items()}, "signal": signal + 0.5}
    assert decoding_loss(undecided, target) == pytest.approx(3 * math.log(2) + 1)


def test_scores_that_are_not_finite_make_no_surface():
    overrides = ["octree.depth=4", "octree.voxel_size=null"]
    config = load_config(PROJECTS / "configs/autoencoder.yaml", overrides)
    task = reconstruct.TASKS["autoencoder"](config).eval()
    next(task.parameters()).data.fill_(torch.nan)
    with pytest.raises(ValueError, match="scores are not finite"):
        task.reconstruct(Points(*raw_layouts.ball(0)))


def test_leaf_iou_is_taken_sample_by_sample():
    a, b, c = (torch.full((1, 3), value) for value in (-0.5, 0.1, 0.7))
    grown = built(Points(torch.cat([a, b])), Points(c), Points(a))
    target = built(Points(torch.cat([b, c])), Points(c), Points(b))
    assert leaf_iou(grown, target).tolist() == pytest.approx([100 / 3, 100, 0])


def test_scores_are_means_over_the_shapes(monkeypatch):
    config = load_config(PROJECTS / "configs/autoencoder.yaml", ["octree.depth=4"])
    task = reconstruct.TASKS["autoencoder"](config)

    def decode(source, target):
        signal = source.get_input_feature("ND", nempty=True) + source.batch_size
        return {"octree_out": source, "signal": signal, "logits": {}}

    monkeypatch.setattr(task, "decode", decode)
    for count in (2, 1):
        batch = merge_points([Points(*raw_layouts.ball(seed)) for seed in range(count)])
        task.evaluate((batch, batch))
    assert task.scores() == pytest.approx({"loss": (16 + 16 + 4) / 3, "leaf_iou": 100})


@pytest.mark.parametrize("size", ["octree.voxel_size=null", "octree.voxel_size=2"])
def test_a_perfect_decoder_gives_back_the_surface_in_the_files_coordinates(monkeypatch, size):
    config = load_config(PROJECTS / "configs/autoencoder.yaml", [size, "octree.depth=4"])
    task = reconstruct.TASKS["autoencoder"](config)
    monkeypatch.setattr(
        task,
        "decode",
        lambda source, _: {"octree_out": source, "signal": source.get_input_feature("ND", True)},
    )
    xyz, normals = map(torch.from_numpy, raw_layouts.ball(0, count=3000))
    surface = task.reconstruct(Points(25 * xyz.double() + 1e6, normals))
    radii = (surface.points - 1e6).norm(dim=1)
    assert_close(radii, torch.full_like(radii, 10), rtol=0.01, atol=0)


def test_surface_points_lie_along_the_normal():
    octree = built(Points(torch.full((1, 3), 0.01)))
    point = surface_points(octree, torch.tensor([[0, 0, 0.5, -0.25]]))
    assert point.points.tolist() == [[1 / 16, 1 / 16, 1 / 32]]
    assert point.normals.tolist() == [[0, 0, 1]]
