"""Every layer equals the dense operator, with gradients."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ocnn import spconv
from ocnn._geometry import Geometry
from tests.conftest import INTERPRETED
from tests.conv.oracle import dtype_of
from tests.spconv.oracle import (
    check_layer,
    check_with_inverse,
    random_tensor,
    to_grid,
)
from tests.tolerances import assert_close, assert_each_close
from tests.voxels.test_maps import geometries

KINDS = ["SubMConv", "SparseConv", "SparseConvTranspose", "SparseMaxPool", "SparseAvgPool"]
with_fixtures = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def make_layer(kind, window, channels=(3, 2)):
    if kind == "SubMConv":
        window = window._replace(size=tuple(size | 1 for size in window.size))
    layer = getattr(spconv, f"{kind}{len(window.size)}d")
    return layer(*window) if "Pool" in kind else layer(*channels, *window)


def check(layer, x, precision=torch.float64):
    has_inverse = not (layer.subm or layer.transposed)
    (check_with_inverse if has_inverse else check_layer)(layer, x, precision)


@pytest.mark.parametrize("kind", KINDS)
@with_fixtures
@given(window=geometries(), duplicates=st.sampled_from([0, 7]), seed=st.integers(0, 99))
def test_random_geometries(kind, window, duplicates, seed, device):
    torch.manual_seed(seed)
    if max(window.size) == 1:  # Such a layer may be pointwise, which has a test of its own.
        window = window._replace(size=(*window.size[:-1], 2))
    shape = torch.randint(7, 10 if len(window.size) < 4 else 8, (len(window.size),)).tolist()
    check(make_layer(kind, window), random_tensor(shape, duplicates=duplicates, device=device))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("stride", [1, 2])
def test_kernels_of_one_tap(kind, stride):
    layer = make_layer(kind, Geometry((1, 1, 1), (stride,) * 3, (0, 0, 0), (1, 1, 1)))
    (check if stride == 2 else check_layer)(layer, random_tensor([5, 6, 7]))


@pytest.mark.triton
@pytest.mark.filterwarnings("error:.*runs on PyTorch")
@pytest.mark.parametrize(
    "kind, size, stride, padding, duplicates",
    [
        ("SubMConv", (5, 5, 5), 1, 0, 9),
        ("SparseConv", (3, 3, 3), 2, 1, 0),
        ("SparseConvTranspose", (2, 4), 2, 0, 0),
        ("SparseConv", (2, 2, 2), 2, 0, 0),
        ("SparseConvTranspose", (2, 2, 2), 2, 1, 0),
        ("SparseAvgPool", (2, 2, 2), 2, 0, 0),
        ("SparseConv", (3,), 2, 1, 0),
        ("SubMConv", (3, 1, 3, 3), 1, 0, 0),
    ],
)
def test_on_the_kernels(kind, size, stride, padding, duplicates, precision, triton_device):
    if INTERPRETED and precision != torch.float32:
        pytest.skip("one precision is enough for the slow interpreter")
    axes, channels, rows = len(size), *((3, 20) if INTERPRETED else (32, 3000))
    window = Geometry(size, (stride,) * axes, (padding,) * axes, (1,) * axes)
    shape = [5, 6, 7, 3][:axes] if INTERPRETED else [[4000, 61, 15, 8][axes - 1]] * axes
    x = random_tensor(shape, channels, rows, duplicates, dtype_of(precision), triton_device)
    check(make_layer(kind, window, (channels, channels)), x, precision)


def test_output_padding():
    layer = spconv.SparseConvTranspose2d(3, 2, 3, 2, 1, output_padding=(1, 0))
    assert check_layer(layer, random_tensor([5, 6])).spatial_shape == [10, 11]


def test_submanifold_pooling():
    check_layer(spconv.pool.SparseMaxPool(2, 3, padding=1, subm=True), random_tensor([5, 6]))


def test_second_derivatives():
    x = random_tensor([4, 4], channels=2, rows=6, duplicates=2)
    net = spconv.SparseSequential(
        spconv.SubMConv2d(2, 2, 3),
        spconv.SparseConv2d(2, 2, 2, 2, indice_key="down"),
        spconv.SparseInverseConv2d(2, 1, 2, "down"),
    ).double()
    assert torch.autograd.gradgradcheck(
        lambda features, *_: net(x.replace_feature(features)).features,
        (x.features, *net.parameters()),
    )


def test_autocast_in_eval(device):
    x = random_tensor([6, 6, 6], 32, dtype=torch.float32, device=device)
    net = spconv.SparseSequential(spconv.SubMConv3d(32, 32, 3), spconv.SubMConv3d(32, 32, 1))
    want = net.to(device).eval()(x).features
    with torch.autocast(device.type, torch.bfloat16), torch.inference_mode():
        got = net(x).features
    assert got.dtype == torch.bfloat16
    assert_close(got, want)


def test_global_pooling_with_an_empty_sample(device):
    x = random_tensor([5, 5], duplicates=4, device=device)
    x.batch_size = 3
    features = x.features.detach().cpu().requires_grad_()
    grid, mask = (to_grid(f, x)[:2].flatten(2) for f in (features, torch.ones_like(features)))
    for layer, want in [
        (spconv.SparseGlobalMaxPool(), grid.where(mask > 0, -torch.inf).amax(2)),
        (spconv.SparseGlobalAvgPool(), grid.sum(2) / mask.sum(2)),
    ]:
        got = layer(x)
        assert not got[2].any()
        (got_grad,) = torch.autograd.grad(got.square().sum(), x.features)
        (want_grad,) = torch.autograd.grad(want.square().sum(), features, retain_graph=True)
        assert_each_close([got[:2], got_grad], [want, want_grad])


def test_max_pooling_keeps_nan_and_minus_infinity():
    indices = torch.tensor([[0, 0, 0], [0, 0, 1], [0, 1, 1]], dtype=torch.int32)
    nan, inf = torch.nan, torch.inf
    features = torch.tensor([[1, nan, -inf], [nan, 2, -inf], [3, 3, -inf]])
    out = spconv.SparseMaxPool2d(2)(spconv.SparseConvTensor(features, indices, [2, 2], 1))
    assert out.features[0, :2].isnan().all() and out.features[0, 2] == -inf


def test_dense_and_sums(device):
    a, b = (random_tensor([4, 5, 3], duplicates=n, device=device) for n in (5, 0))
    grids = [to_grid(x.features.cpu(), x) for x in (a, b)]
    assert_close(a.dense(), grids[0])
    assert_close(spconv.functional.sparse_add(a, b).dense(), sum(grids))
    assert_close(spconv.SparseConvTensor.from_dense(a.dense(False)).dense(), grids[0])
    branches = spconv.ConcatTable().add(spconv.Identity()).add(spconv.SparseReLU())(b)
    assert_close(spconv.AddTable()(branches).dense(), grids[1] + grids[1].relu())
    assert_close(spconv.JoinTable()(branches).dense(), torch.cat([grids[1], grids[1].relu()], 1))


@pytest.mark.parametrize("kind", KINDS)
def test_no_rows_in_no_rows_out(kind, device):
    x = random_tensor([6, 6, 6], device=device)
    x = spconv.SparseConvTensor(x.features[:0], x.indices[:0], [6, 6, 6], 2)
    layer = make_layer(kind, Geometry((3,) * 3, (2,) * 3, (1,) * 3, (1,) * 3), (3, 3))
    out = layer.to(device).double()(x)
    assert out.features.shape == (0, 3) and out.indices.shape == (0, 4)
    out.features.sum().backward()
    assert not any(parameter.grad.any() for parameter in layer.parameters())


def test_a_compiled_model_gives_the_same():
    net = spconv.SparseSequential(
        spconv.SubMConv2d(3, 4, 3),
        torch.nn.ReLU(),
        spconv.SparseConv2d(4, 2, 2, 2),
        spconv.ToDense(),
    ).double()
    compiled = torch.compile(net, backend="eager")
    for rows in 9, 20:
        x = random_tensor([6, 6], rows=rows)
        assert_close(compiled(x), net(x))
