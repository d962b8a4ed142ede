"""Files of users' own models, on clouds that the export never saw."""

import json
from unittest import mock

import onnx
import pytest
import torch
from torch import nn

import ocnn
from ocnn.nn import octree_pool
from ocnn.octree import Octree, Points
from tests.export.support import (
    Conv5,
    HandWritten,
    assert_portable,
    calibrated,
    call,
    every_model,
    open_file,
    run,
    scene,
)
from tests.tolerances import assert_close

PLACEMENT = {"depth": 4, "voxel_size": 0.2}
LAYERS = "layers", torch.float32


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return calibrated(HandWritten(False), scene(500, 3), "NDLPF", False, **PLACEMENT).train()


@pytest.fixture(scope="module")
def path(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("onnx") / "model.onnx"
    options = {"feature": "NDLPF", "softmax": False, "metadata": {"classes": ['é "x"', "=1"]}}
    ocnn.export_onnx(model, path, scene(300, 2, seed=1), **options, **PLACEMENT)
    assert model.training
    model.eval()
    return path


@pytest.fixture(scope="module")
def session(path):
    return open_file(path)


@torch.no_grad()
def logits(model, cloud):
    return call(model, cloud, "NDLPF", False, **PLACEMENT)


def test_a_hand_written_model_agrees_on_any_cloud(model, session):
    clouds = [scene(count, 3, seed=count) for count in (1, 2, 40, 5000)]
    on_faces, in_one_leaf = scene(500, 2.8), scene(20, 0.01)
    on_faces.points = on_faces.points.round(decimals=1)
    for cloud in [*clouds, on_faces, in_one_leaf]:
        assert_close(run(session, cloud), logits(model, cloud), LAYERS)


def test_points_that_are_not_finite_get_nan_and_change_no_other(model, session):
    cloud = scene(200, 3)
    cloud.points[0, 0], cloud.points[1, 2], cloud.points[2, 1] = torch.nan, -torch.inf, 3.4e38
    cloud.features[3, 1], cloud.normals[4, 0] = torch.nan, torch.inf
    result = run(session, cloud)
    assert result[:5].isnan().all()
    assert_close(result[5:], logits(model, cloud[5:]), LAYERS)
    assert run(session, cloud[:5]).isnan().all()
    assert run(session, cloud[:0]).shape == (0, 5)


@pytest.mark.parametrize("shift", [3.5, -1e20])
def test_a_cloud_wider_than_the_cube_is_an_error_that_says_so(session, shift):
    cloud = scene(200, 3)
    cloud.points[7, 1] += shift
    with pytest.raises(Exception, match=r"spans more than 16 cells of 0\.2: cut it into tiles"):
        run(session, cloud)


def test_the_file_is_standard_onnx_alone_and_describes_itself(path, session):
    proto = onnx.load(path)
    onnx.checker.check_model(proto, full_check=True)
    assert_portable(path)
    assert list(path.parent.iterdir()) == [path]
    assert [(v.name, v.type, v.shape) for v in session.get_inputs() + session.get_outputs()] == [
        ("points", "tensor(double)", ["N", 3]),
        ("features", "tensor(float)", ["N", 2]),
        ("normals", "tensor(float)", ["N", 3]),
        ("output", "tensor(float)", ["N", 5]),
    ]
    metadata = {entry.key: json.loads(entry.value) for entry in proto.metadata_props}
    assert metadata == {"classes": ['é "x"', "=1"], "max_extent": 3.0, "format_version": 1}


class SumsOverLeaves(nn.Module):
    """It takes the octree alone, and adds many rows into few."""

    def forward(self, octree):
        data = octree.get_input_feature("LP").repeat(1, 4)
        return data + ocnn.nn.octree_global_pool(data.exp(), octree, 5)


def test_points_in_a_box_get_their_leaves_results_on_any_number_of_threads(tmp_path):
    model, path, cloud = SumsOverLeaves(), tmp_path / "model.onnx", Points(torch.rand(30_000, 3))
    cloud.points = cloud.points.double() * 4 - 1
    cloud.points[:20, 0], cloud.points[20:40, 1] = 3, -1
    ocnn.export_onnx(model, path, cloud[:50], depth=5, full_depth=5, box=(-1, 3), softmax=False)
    octree, session = Octree(5, 5), open_file(path, threads=4)
    leaves = octree.build_octree(cloud, -1, 3)
    want = model(octree)[octree.nempty_index(5)[leaves]].float()
    for _ in range(5):
        assert_close(run(session, cloud), want)
    with pytest.raises(Exception, match="a point lies outside the box"):
        run(session, Points(cloud.points + 0.1))


def test_the_wide_layer_of_these_tests_is_a_dense_5x5x5_convolution():
    octree, layer = Octree.from_points(scene(300, 1), depth=3), Conv5(2, 3, True)
    data = torch.randn(int(octree.nnum_nempty[3]), 2)
    grid = ocnn.nn.octree2voxel(data, octree, 3, True).permute(0, 4, 1, 2, 3)
    weights = layer.weights.view(3, 5, 5, 5, 2).permute(0, 4, 1, 2, 3)
    x, y, z, sample = octree.xyzb(3, True)
    dense = nn.functional.conv3d(grid, weights, padding=2)
    assert_close(layer(data, octree, 3), dense[sample, :, x, y, z])


MODELS = {
    "UNet": (lambda nempty: ocnn.models.UNet(12, 5, nempty=nempty), 8),
    "SegNet": (lambda nempty: ocnn.models.SegNet(12, 5, 3, nempty=nempty), 8),
    "ResNet": (lambda nempty: ocnn.models.ResNet(12, 5, 2, 3, nempty), 6),
    "LeNet": (lambda nempty: ocnn.models.LeNet(12, 5, 4, nempty), 6),
    "HRNet": (lambda nempty: ocnn.models.HRNet(12, 5, 3, nempty=nempty), 6),
    "HandWritten": (HandWritten, 7),
}


@every_model
@pytest.mark.parametrize("nempty", [False, True])
@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_every_model_agrees_on_up_to_200_000_points(name, nempty, tmp_path):
    make, depth = MODELS[name]
    per_point, width = name in ("UNet", "SegNet", "HandWritten"), 0.19 * 2**depth
    placement = {"depth": depth, "voxel_size": 0.2 if per_point else None}
    # Fitted to sparse clouds alone, UNet gives a dense one logits in the thousands.
    batch = [
        *(scene(count, width, seed=count) for count in (50, 900, 3000)),
        scene(20_000, width / 3),
    ]
    model = calibrated(make(nempty), batch, "NDLPF", nempty, per_point, **placement)
    path, example = tmp_path / "model.onnx", scene(3000, width / 3)
    options = {"feature": "NDLPF", "nempty": nempty, "softmax": False}
    ocnn.export_onnx(model, path, example, **options, **placement)
    assert_portable(path)
    session = open_file(path)
    for count in (1, 2, 10, 1000, 20_000, 200_000):
        cloud = scene(count, width * min(1, count**0.5 / 200), seed=count)
        arguments = model, cloud, "NDLPF", nempty, per_point
        want = call(*arguments, **placement)
        errors = errors_by_row(run(session, cloud), want)
        wrong = ~(errors <= 1e-4)
        print(f"{name}, nempty={nempty}, {count} points: {errors.max():.1e}, {wrong.sum()} wrong")
        if wrong.any():
            # Among millions of maxima a few nearly tie, and rounding decides which is unpooled.
            # A row may differ only if that decision changes it in PyTorch too.
            with mock.patch.object(octree_pool, "_max_pool", with_near_ties_reversed):
                depends_on_tie = errors_by_row(call(*arguments, **placement), want) > 1e-5
            print(f"  {depends_on_tie.sum()} depend on a near tie")
            assert depends_on_tie[wrong].all() and depends_on_tie.float().mean() < 0.05


def errors_by_row(got, want):
    """The logits are compared too, since a saturated softmax hides their errors."""
    of_logits = (got - want).abs().amax(1) / want.abs().max()
    return (got.softmax(1) - want.softmax(1)).abs().amax(1).maximum(of_logits)


def with_near_ties_reversed(data, octree, depth, nempty, max_pool=octree_pool._max_pool):
    """Names the runner-up wherever it is within a few roundings of the maximum."""
    out, winners = max_pool(data, octree, depth, nempty)
    rows = ocnn.nn.octree_pad(data, octree, depth, -torch.inf) if nempty else data
    siblings = rows.unflatten(0, (-1, 8))
    best = siblings.amax(1)
    second, runners_up = siblings.scatter(1, winners[:, None], -torch.inf).max(1)
    is_near = (best - second < 5e-7 * best.abs().clamp(min=1)) & (best != 0)
    return out, runners_up.where(is_near, winners)
