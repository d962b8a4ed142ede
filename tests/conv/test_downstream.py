"""Fused blocks and cached plans stay right under what programs do to an octree."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

import ocnn
from ocnn import modules
from ocnn.nn import OctreeConv, kernels
from ocnn.nn.octree_conv_t import octree_conv_triton
from ocnn.octree import Octree
from tests.conv.oracle import make_octree
from tests.tolerances import assert_close

pytestmark = pytest.mark.triton

DEPTH = 3


class Copied(Octree):
    def __init__(self, octree):
        super().__init__(octree.depth, octree.full_depth)
        self.__dict__.update(octree.__dict__)
        self.start_depth = DEPTH

    def batch_id(self, depth, nempty=False):
        raise AssertionError("a convolution has no use for a subclass's own rows")


def regrow(octree):
    nodes = len(octree.keys[DEPTH - 1])
    octree.octree_split(torch.arange(nodes) % 29 == 3, DEPTH - 1)
    octree.octree_grow(DEPTH)
    octree.octree_split(torch.arange(len(octree.keys[DEPTH])) % 3 == 0, DEPTH)
    return octree


def regrow_through_a_copy(octree):
    regrow(Copied(octree))
    return octree


def regrow_below_a_lowered_depth(octree):
    octree.depth = octree.full_depth
    return regrow(octree)


def empty_nodes_in_place(octree):
    for depth in (DEPTH - 1, DEPTH):
        octree.children[depth][octree.nempty_index(depth)[:2]] = -1
        if depth < DEPTH:
            octree.octree_grow(DEPTH)
    return octree


def assign_slices(octree):
    for levels in (octree.keys, octree.children):
        levels[DEPTH] = torch.cat([levels[0][:1], levels[DEPTH]])[1:]
    return octree


def pickled_in_inference_mode(octree):
    with torch.inference_mode():
        return pickle.loads(pickle.dumps(Copied(octree)))


def pristine(octree):
    """The same nodes on the CPU, grown anew and with nothing cached."""
    fresh = ocnn.octree.init_octree(DEPTH, DEPTH - 1, octree.batch_size)
    for depth in (DEPTH - 1, DEPTH):
        fresh.octree_split(octree.children[depth].cpu() >= 0, depth)
        if depth < DEPTH:
            fresh.octree_grow(DEPTH)
    return fresh


def step(blocks, octree, x):
    x = x.clone().requires_grad_()
    same, down, up = blocks
    out = up(down(same(x, octree, DEPTH), octree, DEPTH), octree, DEPTH - 1)
    return out, torch.autograd.grad(out.sin().sum(), [x, same.conv.weights, down.conv.weights])


@pytest.mark.parametrize(
    ("edit", "nempty"),
    [
        (regrow_through_a_copy, True),
        (regrow_below_a_lowered_depth, False),
        (empty_nodes_in_place, False),
        (empty_nodes_in_place, True),
        (assign_slices, True),
        (pickled_in_inference_mode, True),
    ],
)
def test_fused_blocks_follow_an_edited_octree(edit, nempty, triton_device, monkeypatch):
    octree = make_octree((6, 3), DEPTH, triton_device)
    blocks = nn.ModuleList(
        [
            modules.OctreeConvBn(7, 7, "311", nempty=nempty),
            modules.OctreeConvBn(7, 7, 2, 2, nempty),
            modules.OctreeDeconvBnRelu(7, 7, 2, 2, nempty),
        ]
    )
    exact = copy.deepcopy(blocks).double()
    blocks.to(triton_device)
    with torch.inference_mode():
        x = torch.ones(len(octree.key(DEPTH, nempty)), 7, device=triton_device)
        blocks[1].conv(blocks[0].conv(x, octree, DEPTH), octree, DEPTH)
    octree = edit(octree)
    x = torch.randn(len(octree.key(DEPTH, nempty)), 7)
    got, got_grads = step(blocks, octree, x.to(triton_device))
    assert type(got.grad_fn).__name__ == "_FusedBackward"
    monkeypatch.setattr(ocnn.nn.octree_conv, "DISABLE_TRITON", True)
    want, want_grads = step(exact, pristine(octree), x.double())
    for a, b in zip([got, *got_grads], [want, *want_grads], strict=True):
        assert_close(a, b)


def test_a_forward_mode_derivative_is_not_dropped(triton_device):
    block = modules.Conv1x1BnRelu(7, 7).eval().requires_grad_(False)
    x, tangent = torch.randn(2, 9, 7)

    def derivative(block, x, tangent):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(block(forward_ad.make_dual(x, tangent))).tangent

    want = derivative(copy.deepcopy(block).double(), x.double(), tangent.double())
    assert_close(derivative(*(t.to(triton_device) for t in (block, x, tangent))), want)


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is not nn.functional.linear:
            return super().__torch_function__(function, types, args, kwargs)
        return 2 * function(args[0], args[1].as_subclass(torch.Tensor))


def test_weights_of_a_tensor_subclass_compute_in_their_own_way(triton_device):
    block = modules.Conv1x1Bn(7, 7).to(triton_device).eval()
    x, linear = torch.randn(9, 7, device=triton_device), block.conv.linear
    with torch.no_grad():
        want = block.bn(2 * linear(x))
        linear.weight = nn.Parameter(linear.weight.as_subclass(Doubling))
        assert_close(block(x), want)


def test_disable_triton_holds_for_a_callers_own_table(triton_device, monkeypatch):
    monkeypatch.setattr(ocnn.nn.octree_conv, "DISABLE_TRITON", True)
    monkeypatch.setattr(
        "ocnn._runtime.route._probe_triton", lambda *_: pytest.fail("asked for Triton")
    )
    octree, layer = make_octree((6, 3), DEPTH, triton_device), OctreeConv(3, 3).to(triton_device)
    table, weights = octree.get_neigh(DEPTH), layer.weights.permute(2, 0, 1)
    x = torch.randn(len(table), 3, device=triton_device, requires_grad=True)
    want = layer(x, octree, DEPTH)
    assert_close(octree_conv_triton(x, weights, None, table), want)
    assert_close(kernels.conv_fwd_implicit_gemm(x, weights, None, table), want)
    grads = kernels.conv_bwd_implicit_gemm(want, x, weights, None, table, (True, False, False))
    assert_close(grads[0], torch.autograd.grad(want, x, want)[0])
