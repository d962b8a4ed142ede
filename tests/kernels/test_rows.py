"""The Triton forms of gathering and pooling equal the PyTorch ones in float64."""

import pytest
import torch

from ocnn._ops import gather_rows
from ocnn.nn import octree_global_pool, octree_max_pool
from tests.conv.oracle import dtype_of, make_octree
from tests.layers.catalogue import OPERATORS
from tests.tolerances import assert_close

pytestmark = pytest.mark.triton


def derivatives(function, x):
    """The output, the gradient, and the gradient of the gradient."""
    x = x.detach().requires_grad_()
    out = function(x)
    weights = torch.arange(out.numel(), device=x.device).view(out.shape) % 7
    weights = weights.to(x.dtype).requires_grad_()
    (plain,) = torch.autograd.grad(out, x, weights, retain_graph=True)
    (first,) = torch.autograd.grad(out, x, weights, create_graph=True)
    return out, plain, first, *torch.autograd.grad(first, weights, x)


def assert_same(function, x, node, precision):
    got = derivatives(function, x)
    assert type(got[0].grad_fn).__name__ == node
    for a, b in zip(got, derivatives(function, x.cpu().double()), strict=True):
        assert_close(a, b, precision)


@pytest.mark.parametrize(
    "channels, index_type", [(7, torch.int32), (20, torch.int64), (40, torch.int64)]
)
def test_gather_with_missing_and_repeated_rows(channels, index_type, precision, triton_device):
    x = torch.randn(channels, 50).to(triton_device, dtype_of(precision)).t()
    index = torch.randint(-1, 50, (301,), dtype=index_type)[1:]
    assert_same(lambda x: gather_rows(x, index.to(x.device)), x, "_TritonGatherBackward", precision)


@pytest.mark.parametrize("channels, nempty", [(7, True), (40, False), (40, True)])
def test_max_pool_with_ties_and_negative_values(channels, nempty, precision, triton_device):
    octree = make_octree((40, 9), 3)
    rows = int((octree.nnum_nempty if nempty else octree.nnum)[3])
    x = torch.randint(-9, 2, (rows, channels)).to(triton_device, dtype_of(precision))
    assert_same(
        lambda x: octree_max_pool(x, octree.to(x.device), 3, nempty),
        x,
        "TritonMaxPoolBackward",
        precision,
    )


@pytest.mark.parametrize("channels, nempty", [(7, True), (40, False)])
def test_global_pool_with_an_empty_sample(channels, nempty, precision, triton_device):
    octree = make_octree((300, 0, 9), 4)
    x = torch.randn(channels, len(octree.key(4, nempty))).to(triton_device, dtype_of(precision)).t()
    assert_same(
        lambda x: octree_global_pool(x, octree.to(x.device), 4, nempty),
        x,
        "TritonRunMeansBackward",
        precision,
    )


def test_max_pool_keeps_nan_and_gives_zero_for_a_childless_parent(triton_device):
    octree = make_octree((3,), 2, triton_device)
    x = torch.full((int(octree.nnum[2]), 1), -1.0, device=triton_device)
    x[3] = torch.nan
    assert octree_max_pool(x, octree, 2).isnan().sum() == 1
    pooled = octree_max_pool(x[:1].expand(int(octree.nnum_nempty[1]), 1), octree, 1, True)
    assert pooled.tolist() == [[-1.0]]
    full = make_octree((1,), 4, triton_device)
    assert sorted(octree_max_pool(x[:1], full, 2, True)[:, 0].tolist()) == [-1.0] + [0.0] * 7


@pytest.mark.parametrize("name", ["max_pool", "global_pool", "nearest_upsample"])
def test_batched_gradients_equal_one_at_a_time(name, triton_device):
    octree = make_octree((25, 9), 3, triton_device)
    data = torch.randn(int(octree.nnum_nempty[2]), 8, device=triton_device, requires_grad=True)
    out = OPERATORS[name](data, octree, 2, True)
    assert "Triton" in type(out.grad_fn).__name__
    upstream = torch.randn(2, *out.shape, device=triton_device)
    (got,) = torch.autograd.grad(out, data, upstream, retain_graph=True, is_grads_batched=True)
    want = [torch.autograd.grad(out, data, grad, retain_graph=True)[0] for grad in upstream]
    assert_close(got, torch.stack(want))
