import numpy as np
import pytest
import torch
from torch.nn import functional

from ocnn import nn
from ocnn.nn.octree_interp import octree_nearest_upsample
from tests.layers.support import (
    assert_same_function,
    both_modes,
    build,
    clouds,
    features,
    from_dense,
    queries,
    to_dense,
)
from tests.tolerances import assert_close

both_methods = pytest.mark.parametrize("method", ["linear", "nearest"])


def dense_interp(data, octree, depth, nempty, pts, method):
    """grid_sample of the features, over grid_sample of where nodes exist. `pts` is in [-1, 1]."""

    def sample(x):
        grid = to_dense(x, octree, depth, nempty)
        where = pts[:, :3].double().flip(1).expand(len(grid), 1, 1, -1, 3)
        mode = "bilinear" if method == "linear" else "nearest"
        values = functional.grid_sample(grid, where, mode, align_corners=False)
        return values[pts[:, 3].long(), :, 0, 0, torch.arange(len(pts))]

    total = sample(torch.ones_like(data))
    return sample(data) / (total + 1e-12 if method == "linear" else total.clamp(min=1))


def near_the_clouds(device):
    pts = queries(clouds())
    pts[:, :3] = (pts[:, :3] + 0.05 * torch.randn(len(pts), 3)).clamp(-0.999, 0.999)
    return pts.to(device)


@both_modes
@both_methods
def test_interp_matches_grid_sample(octree, device, nempty, method, dtype):
    pts = near_the_clouds(device)
    assert_same_function(
        lambda x: nn.OctreeInterp(method, nempty)(x, octree, 4, pts),
        lambda x: dense_interp(x, octree, 4, nempty, pts, method),
        features(octree, 4, nempty, dtype=dtype),
    )


@both_modes
def test_linear_interp_is_differentiable_in_the_queries(octree, device, nempty):
    xyz, sample = queries(clouds()).to(device).double().split(3, dim=1)
    layer = nn.OctreeInterp("linear", nempty)
    assert_same_function(
        lambda x, p: layer(x, octree, 4, torch.cat([p, sample], 1)),
        lambda x, p: dense_interp(x, octree, 4, nempty, torch.cat([p, sample], 1), "linear"),
        features(octree, 4, nempty, dtype=torch.float64),
        xyz,
    )


def test_linear_interp_has_second_derivatives_in_features_and_queries():
    samples = clouds((6,))
    octree = build(samples, depth=2)
    data = features(octree, 2, True, 2, torch.float64).requires_grad_()

    def read(x, xyz):
        return nn.OctreeInterp(nempty=True)(x, octree, 2, functional.pad(xyz, (0, 1)))

    assert torch.autograd.gradgradcheck(read, (data, samples[0].double().requires_grad_()))


@both_modes
@both_methods
@pytest.mark.parametrize("target", [3, 4])
def test_upsample_interpolates_at_the_finer_centres(octree, nempty, method, target):
    *cell, sample = octree.xyzb(target, nempty)
    centres = (torch.stack(cell, 1) + 0.5) / 2 ** (target - 1) - 1
    pts = torch.cat([centres, sample[:, None]], 1)
    assert_same_function(
        lambda x: nn.OctreeUpsample(method, nempty)(x, octree, 2, target),
        lambda x: dense_interp(x, octree, 2, nempty, pts, method),
        features(octree, 2, nempty),
    )


@both_modes
def test_nearest_upsample_copies_parents_to_children(octree, nempty, dtype):
    def oracle(x):
        grid = functional.interpolate(to_dense(x, octree, 3, nempty), scale_factor=2)
        return from_dense(grid, octree, 4, nempty)

    data = features(octree, 3, nempty, dtype=dtype)
    assert_same_function(lambda x: octree_nearest_upsample(x, octree, 3, nempty), oracle, data)


@both_methods
def test_upsampling_to_the_same_depth_returns_the_input(octree, method):
    data = features(octree, 3, False)
    assert nn.OctreeUpsample(method)(data, octree, 3, 3) is data


@both_methods
@pytest.mark.parametrize("axis", range(3))
def test_nothing_is_read_across_a_wall(device, method, axis):
    def on_axis(*values):
        xyz = torch.full((len(values), 3), 0.0625)
        xyz[:, axis] = torch.tensor(values)
        return xyz

    octree = build([on_axis(-0.95, 0.95)]).to(device)
    data = torch.tensor([[1.0], [100.0]], device=device)
    pts = queries([on_axis(-1.3, -1.0, -0.99, 0.99999994, 1.0, 1.3)]).to(device)
    for bound_check, expected in [
        (False, [1, 1, 1, 100, 100, 100]),
        (True, [0, 1, 1, 100, 100, 0]),
    ]:
        got = nn.OctreeInterp(method, True, bound_check)(data, octree, 4, pts)
        assert_close(got.flatten(), torch.tensor(expected))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_every_point_finds_its_own_leaf_at_depth_16(device, dtype):
    on_faces = torch.tensor([[-1, 1, 0], [0.5, -1e-9, 0.99999994]])
    xyz = torch.cat([*clouds((50,)), on_faces]).to(dtype)
    octree = build([xyz], depth=16).to(device)
    pts = queries([xyz]).to(device, torch.promote_types(dtype, torch.float32))
    cells = torch.stack(octree.xyzb(16, True)[:3], 1)
    got = nn.OctreeInterp("nearest", True)(cells, octree, 16, pts)
    assert torch.equal(got.cpu(), ((xyz.double() + 1) * 2**15).long().clamp(max=2**16 - 1))


@both_methods
@pytest.mark.parametrize("as_corner", [torch.Tensor.clone, torch.Tensor.tolist, np.asarray])
def test_map_coordinates_with_a_box_read_what_unit_coordinates_read(method, as_corner):
    corner = torch.tensor([5e5, 4.2e6, 80.0], dtype=torch.float64)
    unit = [xyz.double() for xyz in clouds()]
    on_map = [(xyz + 1) * 24 + corner for xyz in unit]
    box = {"bbmin": as_corner(corner), "bbmax": as_corner(corner + torch.tensor([48, 48, 30]))}
    octree, layer = build(on_map, **box), nn.OctreeInterp(method, True)
    data = features(octree, 4, True)
    want = layer(data, build(unit), 4, queries(unit))
    assert_close(layer(data, octree, 4, queries(on_map).numpy(), **box), want)


@both_methods
def test_queries_in_cells_need_no_rescaling(octree, device, method):
    data, pts = features(octree, 4, True), near_the_clouds(device).double()
    in_cells = torch.cat([(pts[:, :3] + 1) * 8, pts[:, 3:]], 1)
    want = nn.OctreeInterp(method, True)(data, octree, 4, pts)
    function = getattr(nn, f"octree_{method}_pts")
    layer = nn.OctreeInterp(method, True, rescale_pts=False)
    assert_close(function(data, octree, 4, in_cells, True), want)
    assert_close(layer(data, octree, 4, in_cells), want)


@both_methods
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_the_queries_are_left_unchanged(octree, device, method, dtype):
    pts = (near_the_clouds(device) * 1.5).to(dtype)
    before = pts.clone()
    nn.OctreeInterp(method)(features(octree, 4, False), octree, 4, pts.requires_grad_())
    assert torch.equal(pts, before)


@both_methods
def test_a_sample_that_does_not_exist_finds_nothing(octree, device, method):
    pts = queries(clouds())[:4].to(device)
    pts[:, 3] = torch.tensor([-1, 2, 32768, 65536])
    assert not nn.OctreeInterp(method)(features(octree, 4, False), octree, 4, pts).any()


@both_methods
def test_the_gradient_of_many_queries_in_one_cell_is_summed_in_float32(device, method):
    pts = torch.tensor([[0.0625, 0.0625, 0.0625, 0]])
    octree = build([pts[:, :3]]).to(device)
    data = torch.ones(1, 2, dtype=torch.bfloat16, device=device, requires_grad=True)
    nn.OctreeInterp(method, True)(data, octree, 4, pts.to(device).expand(4096, 4)).sum().backward()
    assert data.grad.tolist() == [[4096, 4096]]


@both_methods
def test_queries_too_coarse_for_the_depth_are_refused(method):
    def interpolate(depth, dtype):
        octree = build(clouds((9,)), depth)
        data = features(octree, depth, True)
        nn.OctreeInterp(method, True)(data, octree, depth, queries(clouds((9,))).to(dtype))

    interpolate(4, torch.float16)
    interpolate(16, torch.float32)
    for depth, dtype in (8, torch.float16), (4, torch.bfloat16):
        with pytest.raises(ValueError, match=f"{dtype} have too little precision"):
            interpolate(depth, dtype)
