import math

import numpy as np
import pytest
import torch

from ocnn.octree import Points, merge_points
from tests.octree.oracle import random_batch, random_cloud
from tests.tolerances import assert_close


def test_tensors_are_stored_as_they_are():
    xyz, colours = torch.zeros(4, 3).half(), torch.zeros(4, 3, dtype=torch.uint8)
    cloud = Points(xyz, features=colours, labels=torch.arange(4), batch_id=torch.zeros(4))
    assert cloud.points is xyz and cloud.features is colours
    assert cloud.labels.shape == cloud.batch_id.shape == (4, 1)
    assert (cloud.npt, cloud.batch_npt) == (4, None)


@pytest.mark.filterwarnings("error")
def test_awkward_arrays_are_converted():
    xyz = np.arange(12, dtype=">f8").reshape(4, 3)[::-1]
    normals = np.broadcast_to(np.float32(1), (4, 3))
    cloud = Points(xyz, normals, features=np.uint16([65535, 0, 1, 2]), labels=[1, 2, 3, 4])
    assert cloud.points.tolist() == xyz.tolist() and cloud.points.dtype == torch.float64
    assert cloud.normals.sum() == 12
    assert cloud.features[:, 0].tolist() == [65535, 0, 1, 2]


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({"points": torch.zeros(5, 4)}, ValueError, r"points must have shape \(N, 3\)"),
        ({"points": torch.zeros(3)}, AssertionError, r"points must have shape \(N, 3\)"),
        ({"points": torch.tensor(1.0)}, ValueError, r"points must have shape \(N, 3\)"),
        ({"normals": torch.zeros(4, 3)}, ValueError, r"normals must have shape \(5, 3\)"),
        ({"features": torch.zeros(5, 2, 2)}, ValueError, r"features must have shape \(5, C\)"),
        ({"batch_id": torch.arange(5)}, ValueError, "pass batch_size"),
        ({"features": torch.zeros(5, 1, device="meta")}, ValueError, "one device"),
        ({"points": "scan.ply"}, TypeError, "points must be a tensor"),
        ({"points": None}, TypeError, "points must be a tensor"),
        ({"points": torch.zeros(5, 3, dtype=torch.cfloat)}, TypeError, "real numbers"),
    ],
)
def test_bad_fields_are_refused(fields, error, message):
    with pytest.raises(error, match=message):
        Points(**{"points": torch.zeros(5, 3)} | fields)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16])
def test_rotation_is_about_x_then_y_then_z(device, dtype):
    xyz, angle = torch.randn(20, 3).to(device, dtype), [0.3, -1.1, 2.0]
    matrix = torch.eye(3, dtype=torch.float64)
    for axis in torch.eye(3, dtype=torch.float64) * torch.tensor(angle, dtype=torch.float64):
        cross = torch.linalg.cross(torch.eye(3, dtype=torch.float64), axis[None])
        matrix = torch.linalg.matrix_exp(cross) @ matrix
    cloud = Points(xyz, xyz)
    with torch.autocast(device.type):
        cloud.rotate(angle)
    assert cloud.points.dtype == dtype
    assert_close(cloud.points, xyz.cpu().double() @ matrix.T)
    assert torch.equal(cloud.normals, cloud.points)


@pytest.mark.parametrize("factor", [[2, 2, 2], [-2, -2, -2], [1, -2, 3], 0.5])
def test_scaled_normals_stay_perpendicular_and_point_outward(device, factor):
    corners = torch.eye(3, device=device)
    cloud = Points(corners, torch.full((3, 3), 3**-0.5, device=device))
    cloud.scale(factor)
    assert_close(cloud.points, torch.eye(3) * torch.tensor(factor))
    heights = (cloud.points * cloud.normals).sum(1)
    assert_close(heights, heights[:1].abs().expand(3))
    assert_close(cloud.normals.norm(dim=1), torch.ones(3))


def test_flip_translate_and_orient(device):
    cloud = Points(*torch.tensor([[[1.0, 2, 3]], [[0.0, 1, -1]]], device=device))
    cloud.flip("xz")
    cloud.translate(torch.tensor([1, 1, 1]))
    assert cloud.points.tolist() == [[0, 3, -2]] and cloud.normals.tolist() == [[0, 1, 1]]
    for axis, expected in [("y", [0, 1, 1]), ("x", [0, -1, -1]), ("xyz", [0, 1, 1])]:
        cloud.orient_normal(axis)
        assert cloud.normals.tolist() == [expected]


def test_no_method_writes_into_the_callers_tensors():
    fields = torch.randn(2, 9, 3)
    before = fields.clone()
    for change in (
        lambda cloud: cloud.flip("xyz"),
        lambda cloud: cloud.scale(-2),
        lambda cloud: cloud.rotate([1, 2, 3]),
        lambda cloud: cloud.translate(1),
        lambda cloud: cloud.orient_normal("x"),
        lambda cloud: cloud.centralize_scale(0, 5),
        lambda cloud: cloud.normalize(0, 5, 2, inplace=True),
    ):
        cloud = Points(*fields)
        change(cloud)
        assert not torch.equal(torch.stack([cloud.points, cloud.normals]), before)
        assert torch.equal(fields, before)


def test_map_coordinates_move_by_python_numbers_exactly():
    cloud = Points([[500000.123, 4200000.456, 80.0]])
    cloud.translate([-500000.123, -4200000.456, -80])
    assert cloud.points.dtype == torch.float64 and not cloud.points.any()


def test_large_integer_coordinates_lose_no_digits(device):
    raw = torch.tensor([[420000001, 0, 0], [420000009, 8, 8]], dtype=torch.int32, device=device)
    centred, moved = Points(raw), Points(raw)
    centred.centralize_scale(*centred.bbox())
    assert_close(centred.points, torch.tensor([[-1.0] * 3, [1.0] * 3]))
    assert moved.inbox_mask(-1, 420000002).tolist() == [True, False]
    moved.translate([-420000000, 0, 0])
    assert moved.points[:, 0].tolist() == [1, 9] and moved.points.dtype == torch.float32


def test_columns_cannot_be_selected():
    with pytest.raises(TypeError, match="indexed by point only"):
        random_cloud()[:, 0]


def test_clip_keeps_every_field_and_the_counts_in_step(device):
    cloud = random_batch(device)
    original = cloud[:]
    mask = cloud.clip(-0.7, 0.7, esp=0.1)
    assert torch.equal(mask, original.points.abs().amax(1) < 0.6)
    assert torch.equal(cloud.normals, original.normals[mask])
    assert cloud.batch_npt.tolist() == [mask[:40].sum(), 0, mask[40:].sum()]
    assert torch.equal(cloud.split_points()[2].features, original.features[40:][mask[40:]])


def test_the_walls_are_not_in_the_box():
    cloud = Points(torch.tensor([[1.0, 0, 0], [0, -1, 0], [0.9, 0, 0]]))
    assert cloud.inbox_mask().tolist() == [False, False, True]


def test_centralize_scale_and_normalize():
    cloud = Points(torch.tensor([[0.0, 0, 0], [4, 2, 1]]))
    assert cloud.normalize(*cloud.bbox(), 2, inplace=False).tolist() == [[0, 0, 0], [2, 1, 0.5]]
    cloud.centralize_scale(*cloud.bbox(), scale=0.8)
    assert_close(cloud.points, torch.tensor([[-0.8, -0.4, -0.2], [0.8, 0.4, 0.2]]))
    single = cloud[0]
    assert single.normalize(*single.bbox(), 1, False).tolist() == [[0, 0, 0]]


def test_the_old_meaning_of_normalize_is_never_silently_lost():
    cloud = Points(torch.tensor([[0.0, 0, 0], [4, 4, 4]]))
    with pytest.raises(TypeError, match=r"Call centralize_scale .* or pass scale and inplace"):
        cloud.normalize(*cloud.bbox(), scale=0.5)
    assert cloud.points.max() == 4
    with pytest.warns(UserWarning, match="centred the cloud"):
        cloud.normalize(*cloud.bbox())
    assert_close(cloud.points, torch.tensor([[-1.0] * 3, [1.0] * 3]))


def test_split_points_undoes_merge_points_in_any_order(device):
    clouds = [random_cloud(count, device) for count in (3, 0, 3, 0)]
    batch = merge_points(clouds)
    assert batch.batch_npt.tolist() == [3, 0, 3, 0] and batch.device == clouds[0].device
    for part, cloud in zip(batch[[3, 0, 4, 1, 2, 5]].split_points(), clouds, strict=True):
        assert torch.equal(part.points, cloud.points) and torch.equal(part.normals, cloud.normals)
        assert part.batch_id is None and part.batch_size == 1
    assert torch.equal(clouds[0].split_points()[0].points, clouds[0].points)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8])
def test_batch_ids_outgrow_a_narrow_type(dtype):
    batch = merge_points([Points(torch.zeros(1, 3, dtype=dtype))] * 300)
    assert batch.batch_id[:, 0].tolist() == list(range(300))


def test_merging_without_batch_info_leaves_no_wrong_ids():
    batch = merge_points([random_cloud(1), random_cloud(1)], update_batch_info=False)
    assert (batch.npt, batch.batch_size, batch.batch_id, batch.batch_npt) == (2, 2, None, None)


def test_init_points_and_copy_from():
    assert Points.init_points().batch_id is None
    cloud, source = Points.init_points(batch_size=2), random_batch()
    assert cloud.batch_id.tolist() == [[0], [1]] and not cloud.points.any()
    cloud.copy_from(source)
    assert cloud.normals is source.normals and cloud.batch_size == 3


def test_save_writes_the_chosen_fields_in_order(tmp_path, device):
    xyz = torch.tensor([[0.5, 1, 2]], device=device, dtype=torch.bfloat16, requires_grad=True)
    cloud = Points(xyz, labels=[7])
    cloud.save(tmp_path / "cloud.xyz", "LNP")
    assert (tmp_path / "cloud.xyz").read_text() == "7.000000 0.500000 1.000000 2.000000\n"
    cloud.save(str(tmp_path / "cloud.npz"))
    with np.load(tmp_path / "cloud.npz") as saved:
        contents = {name: array.tolist() for name, array in saved.items()}
    assert contents == {"points": [[0.5, 1, 2]], "labels": [[7]]}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda cloud: cloud.flip("w"), "letters x, y and z"),
        (lambda cloud: cloud.orient_normal("xy"), "axis must be"),
        (lambda cloud: cloud.scale([1, 0, 1]), "must not contain 0"),
        (lambda cloud: cloud.rotate(math.pi), "three numbers"),
        (lambda cloud: cloud.translate([1, 2]), "dis must be 1 or 3 numbers"),
        (lambda cloud: cloud[:0].bbox(), "empty point cloud"),
        (lambda cloud: cloud.save("cloud.ply"), ".npz or .xyz"),
        (lambda cloud: cloud.save("cloud.xyz", "PQ"), "letters P, N, F, L and B"),
        (lambda cloud: cloud.save("cloud.xyz", "L"), "selects no field"),
        (lambda cloud: merge_points([]), "empty list"),
        (lambda cloud: merge_points([Points(cloud.points), cloud]), "sample 0 has no normals"),
        (lambda cloud: merge_points([cloud, Points(cloud.points)]), "sample 1 has no normals"),
        (lambda cloud: merge_points([cloud, random_batch()]), "already a batch"),
        (lambda cloud: Points(cloud.points, batch_size=2).split_points(), "no batch_id"),
    ],
)
def test_bad_arguments_name_their_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call(random_cloud())
