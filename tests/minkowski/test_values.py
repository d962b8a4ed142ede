"""Every layer equals the dense operator, with gradients."""

import operator

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import ocnn.minkowski as ME
from tests.conftest import INTERPRETED
from tests.conv.oracle import dtype_of
from tests.minkowski.oracle import (
    cells_of,
    check_gradients,
    check_layer,
    exact,
    random_tensor,
    to_grid,
)
from tests.tolerances import assert_close

KINDS = [
    *("Convolution", "ConvolutionTranspose", "GenerativeConvolutionTranspose"),
    *("ChannelwiseConvolution", "MaxPooling", "AvgPooling", "SumPooling", "PoolingTranspose"),
]
with_fixtures = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
every_dimension = pytest.mark.parametrize("axes", [1, 2, 3, 4])


def windows(axes):
    bounds = (4, 3, 2) if axes < 4 else (3, 2, 2)
    return st.tuples(*(st.lists(st.integers(1, n), min_size=axes, max_size=axes) for n in bounds))


def make_layer(kind, window, channels=(3, 2), **options):
    generator = ME.KernelGenerator(*window, dimension=len(window[0]), **options)
    layer = getattr(ME, f"Minkowski{kind}")
    if "Pool" in kind:
        return layer(kernel_generator=generator)
    return layer(*channels[: 1 if "wise" in kind else 2], bias=True, kernel_generator=generator)


@every_dimension
@pytest.mark.parametrize("kind", KINDS)
@settings(with_fixtures, max_examples=7)
@given(data=st.data(), seed=st.integers(0, 99))
def test_random_geometries(kind, axes, data, seed, device):
    torch.manual_seed(seed)
    size, stride, dilation = data.draw(windows(axes))
    rows = data.draw(st.sampled_from(["own", "expanded", "given"]))
    is_cross = "Pool" not in kind and seed % 3 == 1
    size = [k | 1 for k in size] if is_cross else size
    options = {"region_type": int(is_cross), "expand_coordinates": rows == "expanded"}
    layer = make_layer(kind, (size, stride, dilation), **options)
    if getattr(layer, "use_mm", False):
        layer._expands, rows = False, "own"
    fine = [1 + (seed + axis) % 2 for axis in range(axes)]
    coarse = [t * s for t, s in zip(fine, stride, strict=True)]
    strides = (coarse, fine) if layer.is_transpose else (fine, coarse)
    x = random_tensor(axes, strides[0], side=[24, 7, 5, 3][axes - 1], device=device)
    target = None
    if rows == "given":
        target = random_tensor(axes, strides[1], side=3, device=device, beside=x)
    check_layer(layer, x, target)


@pytest.mark.parametrize("kind", ["MaxPooling", "AvgPooling", "PoolingTranspose"])
def test_pooling_whose_odd_size_equals_its_stride_takes_the_coarse_cell(kind):
    check_layer(make_layer(kind, ([3, 3], 3, 2)), random_tensor(2, 3, side=8))


@pytest.mark.triton
@pytest.mark.filterwarnings("error:.*runs on PyTorch")
@pytest.mark.parametrize(
    "kind, size, stride",
    [
        ("Convolution", [3, 3, 3, 3], 1),
        ("Convolution", [2, 2], 1),
        ("Convolution", [1, 1, 1], 2),
        ("ConvolutionTranspose", [2, 2, 2, 1], [2, 2, 2, 1]),
        ("GenerativeConvolutionTranspose", [3], 2),
        ("ChannelwiseConvolution", [3, 3], 2),
        ("MaxPooling", [3, 3, 3], 2),
        ("MaxPooling", [2, 2, 2], 2),
        ("MaxPooling", [1, 2], 3),
        pytest.param("MaxPooling", [6, 6, 6], 6, marks=pytest.mark.gpu),
        ("PoolingTranspose", [2, 2, 2], 2),
    ],
)
def test_on_the_kernels(kind, size, stride, precision, triton_device):
    if INTERPRETED and precision != torch.float32:
        pytest.skip("one precision is enough for the slow interpreter")
    axes = len(size)
    channels, rows, side = (3, 12, 4) if INTERPRETED else (32, 2000, [3000, 50, 13, 6][axes - 1])
    x = random_tensor(axes, 2, channels, rows, side, dtype_of(precision), triton_device)
    if "Max" in kind:  # Distinct values, since the oracle shares a gradient among equal ones.
        ranks = x.F.detach().argsort(0).argsort(0).short()
        x = x._with(
            (ranks + 12_000).view(torch.bfloat16) if precision == torch.bfloat16 else ranks - 999
        )
        x = x._with(x.F.to(dtype_of(precision)).requires_grad_())
    check_layer(make_layer(kind, (size, stride, 1), (channels, channels)), x, None, precision)


def grids(*tensors):
    """The exact features of each, their grid and its mask."""
    box = [-4] * tensors[0].D, [9] * tensors[0].D
    for x, features in zip(tensors, exact(x.F for x in tensors), strict=True):
        yield features, to_grid(features, x, *box), to_grid(torch.ones_like(features), x, *box)


def at(grid, x):
    return grid.movedim(1, -1)[cells_of(x, [-4] * x.D)]


@every_dimension
@pytest.mark.parametrize("kind", ["Max", "Avg", "Sum"])
def test_global_pooling_and_broadcast(kind, axes, device):
    x = random_tensor(axes, 2, device=device)
    pooled = getattr(ME, f"MinkowskiGlobal{kind}Pooling")()(x)
    assert pooled.C.tolist() == [[0] * (1 + axes), [1] + [0] * axes]
    assert pooled.tensor_stride == [0] * axes
    ((features, grid, mask),) = grids(x)
    values, present = grid.flatten(2), mask.flatten(2)
    want = values.sum(2) / (present.sum(2) if kind == "Avg" else 1)
    want = values.where(present > 0, -torch.inf).amax(2) if kind == "Max" else want
    layers = (
        ME.MinkowskiBroadcast,
        ME.MinkowskiBroadcastAddition,
        ME.MinkowskiBroadcastMultiplication,
    )
    got = ME.cat([layer()(x, pooled) for layer in layers])
    want = want[(..., *[None] * axes)].expand_as(grid)
    check_gradients(got.F, at(torch.cat([want, grid + want, grid * want], 1), x), x.F, features)


@every_dimension
def test_instance_norm(axes, device):
    x, norm = random_tensor(axes, device=device), ME.MinkowskiInstanceNorm(3).to(device).double()
    for parameter in norm.parameters():
        parameter.data.normal_()
    operands = [x.F, *norm.parameters()]
    features, weight, bias = exact_operands = exact(operands)
    want = torch.zeros_like(features)
    for sample in range(2):
        rows = x.C[:, 0].cpu() == sample
        normal = F.instance_norm(features[rows].T[None], weight=weight[0], bias=bias[0], eps=1e-8)
        want[rows] = normal[0].T
    check_gradients(norm(x).F, want, operands, exact_operands)


@every_dimension
@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv", "union"])
def test_arithmetic_across_keys(name, axes, device):
    a = random_tensor(axes, 2, side=6, device=device)
    operation = getattr(operator, name, operator.add)
    for _ in range(2):  # The original gets a second union wrong.
        b = random_tensor(axes, 2, side=3, device=device, beside=a)
        out = (ME.MinkowskiUnion() if name == "union" else operation)(a, b)
        (fa, grid_a, in_a), (fb, grid_b, in_b) = grids(a, b)
        cells = torch.stack(cells_of(out, [-4] * axes), 1).tolist()
        assert sorted(cells) == (in_a + in_b)[:, 0].nonzero().tolist()
        want = operation(grid_a, grid_b + 1 - in_b.detach()).where(in_b > 0, grid_a)
        check_gradients(out.F, at(want, out), [a.F, b.F], [fa, fb])


@every_dimension
def test_pruning(axes, device):
    x = random_tensor(axes, device=device)
    keep = x.F[:, 0] > 0
    kept = ME.MinkowskiPruning()(x, keep)
    assert kept.C.equal(x.C[keep]) and kept.coordinate_map_key != x.coordinate_map_key
    (features,) = exact([x.F])
    check_gradients(kept.F, features[keep.cpu()], x.F, features)
    kept = kept._with(kept.F.detach().requires_grad_())
    coarse = check_layer(make_layer("Convolution", ([3] * axes, 2, 1)), kept).detach()
    up = make_layer("ConvolutionTranspose", ([2] * axes, 2, 1), (2, 2)).to(device).double()
    assert up(coarse).coordinate_map_key == x.coordinate_map_key


def random_points(axes, stride, device, rows=70):
    points = (torch.rand(rows, 1 + axes, dtype=torch.float64) * 6 - 3) * torch.tensor([1, *stride])
    points[:, 0] = torch.randint(2, (rows,))
    return points.to(device)


@every_dimension
def test_interpolation(axes, device):
    stride = [2, 1, 3, 1][:axes]
    x, points = random_tensor(axes, stride, device=device), random_points(axes, stride, device)
    ((features, grid, _),) = grids(x)
    (query,) = exact([points])
    want = grid[query[:, 0].long()]
    for axis in range(axes):  # Each cell weighs by a tent around it.
        tent = (1 - (query[:, 1 + axis, None] / stride[axis] - torch.arange(-4, 5)).abs()).relu()
        want = torch.einsum("pcx...,px->pc...", want, tent)
    got = ME.MinkowskiInterpolation()(x, points.requires_grad_())
    check_gradients(got, want, [x.F, points], [features, query])


def test_a_far_query_gets_zeros_and_one_that_is_no_number_nan():
    queries = torch.tensor([[0, 2.0**32], [7, 0], [0, -1e30], [0, torch.nan], [0, torch.inf]])
    x = ME.SparseTensor(torch.ones(2, 1), torch.tensor([[0, 0], [0, -1]]))
    got = x.features_at_coordinates(queries)
    assert not got[:3].any() and got[3:].isnan().all()


@every_dimension
@pytest.mark.parametrize(
    "mode", ["UNWEIGHTED_AVERAGE", "UNWEIGHTED_SUM", "MAX_POOL", "RANDOM_SUBSAMPLE"]
)
def test_a_field_goes_to_voxels_and_back(mode, axes, device):
    points, given = random_points(axes, [1] * axes, device), torch.randn(70, 2).to(device).double()
    mode = ME.SparseTensorQuantizationMode[mode]
    field = ME.TensorField(given.requires_grad_(), points, quantization_mode=mode)
    coarse = ME.MinkowskiSumPooling(2, 2, dimension=axes)(field.sparse())
    got = ME.cat(field.sparse().slice(field), coarse.cat_slice(field))
    assert isinstance(got, ME.TensorField) and got.C.equal(points)

    (features,), cells = exact([given]), points.cpu().floor()
    reduce = [lambda rows, _: rows[0], torch.mean, torch.sum, None, torch.amax][mode]
    same_voxel = (cells[:, None] == cells).all(2)
    merged = torch.stack([reduce(features[rows], 0) for rows in same_voxel])
    parents = cells // torch.tensor([1] + [2] * axes)
    shares = (parents[:, None] == parents).all(2).double() / same_voxel.sum(1)
    check_gradients(got.F, torch.cat([merged, shares @ merged, features], 1), given, features)


@every_dimension
def test_dense(axes, device):
    x = random_tensor(axes, 2, device=device)
    ((features, grid, _),) = grids(x)
    got, lowest, stride = x.dense(grid.shape, torch.tensor([-8] * axes))
    assert lowest.tolist() == [[-8] * axes] and stride.tolist() == [2] * axes
    check_gradients(got, grid, x.F, features)
    wide, *_ = x.dense((2, 3, *[18] * axes), -8, contract_stride=False)
    assert_close(wide[(..., *[slice(None, None, 2)] * axes)], grid)


@pytest.mark.parametrize("kind", KINDS)
def test_no_rows_in_no_rows_out(kind, device):
    x = random_tensor(2, 2, device=device)
    empty = ME.MinkowskiPruning()(x, x.F[:, 0] > 99)
    out = make_layer(kind, ([3, 3], 2, 1), (3, 3)).to(device).double()(empty)
    assert out.shape == (0, 3) and out.C.shape == (0, 3)
    assert [len(rows) for rows in out.decomposed_features] == [0, 0]
    pooled = ME.MinkowskiGlobalMaxPooling()(ME.MinkowskiInstanceNorm(3).to(device)(out))
    assert pooled.F.tolist() == [[0] * 3] * 2
    pooled.F.sum().backward()
    assert not x.F.grad.any()
