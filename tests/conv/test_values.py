"""Every layer equals the dense operator, on both backends."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ocnn
from ocnn.nn import OctreeConv, OctreeConvTriton, OctreeDeconv, OctreeDWConv
from ocnn.nn.octree_conv import octree_conv, octree_deconv
from ocnn.nn.octree_dwconv import octree_dwconv
from tests.conftest import INTERPRETED
from tests.conv.oracle import check_layer, dense, features, make_octree
from tests.tolerances import assert_close

KERNELS = ["333", "222", "311", "131", "113", "331", "313", "133"]

both_modes = pytest.mark.parametrize("nempty", [False, True])
both_strides = pytest.mark.parametrize("stride", [1, 2])


@pytest.fixture(params=["pytorch", pytest.param("triton", marks=pytest.mark.triton)])
def octree(request, triton_device):
    """Its device selects the backend. The interpreter is slow, and gets a small one."""
    if request.param == "pytorch":
        return make_octree()
    return make_octree((12, 5), 3) if INTERPRETED else make_octree((900, 300), 4, triton_device)


def input_depth(layer, octree):
    return octree.depth - (layer.stride == 2 and not layer.is_conv_layer())


def check_at_leaves(layer, octree, *args, **kwargs):
    check_layer(layer, octree, input_depth(layer, octree), *args, **kwargs)


@both_modes
@both_strides
@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("kind", ["conv", "deconv", "depthwise"])
def test_every_variant_matches_dense(kind, kernel, stride, nempty, octree, precision):
    if INTERPRETED and (precision != torch.float32 or kernel not in ("333", "222")):
        pytest.skip("a sample of the variants is enough for the slow interpreter")
    if kind == "depthwise":
        layer = OctreeDWConv(7, kernel, stride, nempty, use_bias=True)
    else:
        layer_type = OctreeConv if kind == "conv" else OctreeDeconv
        layer = layer_type(7, 7, kernel, stride, nempty, use_bias=True)
    check_at_leaves(layer, octree, precision)


def test_the_functions_take_a_dilation_too():
    octree, options = make_octree(), {"nempty": True, "dilation": 2}
    for layer, function, channels in [
        (OctreeConv(3, 2, **options), octree_conv, (3, 2)),
        (OctreeDeconv(3, 2, **options), octree_deconv, (3, 2)),
        (OctreeDWConv(3, **options), octree_dwconv, (3,)),
    ]:
        x = features(layer, octree, 4)
        got = function(x, layer.weights, octree, 4, *channels, **options)
        assert_close(got, dense(layer, octree, 4, x, layer.weights, dilation=(2, 2, 2)))


def make_layer(kind, size, stride, nempty, dilation):
    if kind is OctreeDWConv:
        return kind(3, size, stride, nempty, use_bias=True, dilation=dilation)
    return kind(3, 2, size, stride, nempty, use_bias=True, dilation=dilation)


@given(
    kind=st.sampled_from([OctreeConv, OctreeDeconv, OctreeDWConv]),
    size=st.tuples(*[st.integers(1, 5)] * 2, st.sampled_from([1, 2, 3, 4, 5, 11])),
    stride=st.sampled_from([1, 2]),
    nempty=st.booleans(),
    dilation=st.just((1, 1, 1)) | st.tuples(*[st.integers(1, 3)] * 3),
)
def test_any_size_and_dilation(kind, size, stride, nempty, dilation):
    layer = make_layer(kind, size, stride, nempty, dilation).double()
    check_at_leaves(layer, make_octree((60, 20), 3), torch.float64, dilation=dilation)


@pytest.mark.filterwarnings("error:.*runs on PyTorch")
@pytest.mark.parametrize(
    "kind, size, stride, nempty, dilation",
    [
        (OctreeConv, 3, 1, True, (2, 1, 3)),
        (OctreeConv, (2, 1, 3), 1, False, (1, 1, 1)),
        (OctreeDeconv, (1, 2, 1), 2, True, (1, 1, 1)),
        (OctreeDeconv, 2, 2, False, (2, 2, 2)),
        (OctreeDWConv, (5, 5, 1), 1, True, (1, 1, 1)),
        (OctreeConv, 5, 1, True, (1, 1, 1)),
        (OctreeDeconv, (4, 3, 3), 2, False, (1, 1, 1)),
        (OctreeDWConv, (2, 4, 4), 1, True, (1, 1, 1)),
        (OctreeConv, 1, 2, True, (1, 1, 1)),
    ],
)
def test_other_geometries_on_each_backend(kind, size, stride, nempty, dilation, octree):
    check_at_leaves(make_layer(kind, size, stride, nempty, dilation), octree, dilation=dilation)


@pytest.mark.parametrize(
    "c_in, c_out", [(1, 1), (3, 32), (96, 96), (160, 48), (1000, 7), (8, 1000)]
)
def test_any_channel_counts(c_in, c_out, octree, precision):
    if INTERPRETED and precision != torch.float16:
        pytest.skip("one precision is enough for the slow interpreter")
    kernel = "311" if INTERPRETED else "333"
    layer = OctreeConvTriton(c_in, c_out, kernel, nempty=True, use_bias=True)
    check_layer(layer, octree, 3, precision)


@both_modes
@pytest.mark.parametrize("layer_type", [ocnn.nn.OctreeConvK2, ocnn.nn.OctreeDeconvK2])
def test_k2_layers_match_dense(layer_type, nempty, octree):
    check_at_leaves(layer_type(5, 7, nempty, use_bias=True), octree)


def test_group_conv_convolves_consecutive_slices(octree):
    layer = ocnn.nn.OctreeGroupConv(14, 14, "311", nempty=True, group=2).to(octree.device)
    x = torch.cat([features(conv, octree, 3) for conv in layer.convs], 1)
    parts = zip(layer.convs, x.chunk(2, 1), strict=True)
    want = torch.cat([dense(conv, octree, 3, part, conv.weights) for conv, part in parts], 1)
    assert_close(layer(x, octree, 3), want)


@pytest.mark.parametrize("method", ["block_gemm", "explicit_gemm"])
@pytest.mark.parametrize("max_buffer", [1, 100, int(2e8)])
def test_pytorch_methods_in_float64(method, max_buffer, device):
    layer = OctreeConv(3, 4, nempty=True, method=method, max_buffer=max_buffer).double()
    check_layer(layer, make_octree((20,), 3, device), 3, torch.float64)


@both_strides
@pytest.mark.parametrize("layer_type", [OctreeConv, OctreeDeconv])
def test_zero_rows_give_empty_output_and_zero_gradients(layer_type, stride, octree):
    empty = make_octree((0,), 4, octree.device)
    layer = layer_type(3, 5, 3, stride, nempty=True, use_bias=True).to(octree.device)
    x = features(layer, empty, 3)
    out = layer(x, empty, 3)
    out.sum().backward()
    assert (out.shape, x.grad.shape) == ((0, 5), (0, 3))
    assert not layer.weights.grad.any() and not layer.bias.grad.any()


def test_one_row(octree):
    check_layer(OctreeConv(7, 7, nempty=True), make_octree((1,), 3, octree.device), 3)


@pytest.mark.parametrize("view", ["columns", "offset"])
def test_strided_and_misaligned_input(view, octree):
    layer = OctreeConv(8, 8, "311", nempty=True)
    rows = len(features(layer, octree, 3))
    storage = torch.randn(rows * 16 + 1, device=octree.device)[1:]
    x = storage.view(rows, 16)[:, ::2] if view == "columns" else storage[: rows * 8].view(rows, 8)
    check_layer(layer, octree, 3, x=x.requires_grad_())


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("layer_type", [OctreeConv, OctreeDeconv])
def test_autocast_sets_the_output_type(layer_type, dtype, training, octree):
    layer = layer_type(7, 7, 2, 2, nempty=True, use_bias=True).train(training)
    x = features(layer, octree, input_depth(layer, octree))
    with torch.autocast(octree.keys[0].device.type, dtype):
        check_at_leaves(layer, octree, dtype, x)


def test_weight_gradient_is_not_rounded_to_half(octree):
    layer = OctreeConv(7, 7, "311", nempty=True).to(octree.device)
    x = torch.full_like(features(layer, octree, 3), 1000.0, dtype=torch.float16)
    out = layer(x, octree, 3)
    out.backward(torch.full_like(out, 1000.0))
    assert_close(layer.weights.grad[1], torch.full((7, 7), 1e6 * len(x)))


@pytest.mark.parametrize(
    "make_layer",
    [
        lambda: OctreeConv(7, 7, "311", nempty=True, use_bias=True),
        lambda: OctreeDeconv(7, 7, 2, 2, use_bias=True),
        lambda: OctreeDWConv(7, "311", nempty=True, use_bias=True),
    ],
    ids=["conv", "deconv", "depthwise"],
)
def test_second_derivatives_match_dense(make_layer, octree):
    layer = make_layer().to(octree.device)
    depth = input_depth(layer, octree)
    operands = [features(layer, octree, depth), *layer.parameters()]
    exact = [t.detach().cpu().double().requires_grad_() for t in operands]

    def penalty_gradients(out, inputs):
        first = torch.autograd.grad(out.sin().sum(), inputs, create_graph=True)
        return torch.autograd.grad(sum(g.square().mean() for g in first), inputs)

    got = penalty_gradients(layer(operands[0], octree, depth), operands)
    want = penalty_gradients(dense(layer, octree, depth, *exact), exact)
    for a, b in zip(got, want, strict=True):
        assert_close(a, b)


def test_tables_first_built_in_inference_mode_serve_training(octree):
    layer = OctreeDeconv(7, 7, 2, 2).to(octree.device)
    with torch.inference_mode():
        layer(features(layer, octree, 2), octree, 2)
    check_layer(layer, octree, 2)


@given(
    seed=st.integers(0, 999),
    points=st.lists(st.integers(0, 40), min_size=1, max_size=3),
    kernel=st.sampled_from(KERNELS),
    stride=st.sampled_from([1, 2]),
    nempty=st.booleans(),
)
def test_deconvolution_is_the_adjoint_of_convolution(seed, points, kernel, stride, nempty):
    octree = make_octree(points, seed=seed)
    conv = OctreeConv(3, 4, kernel, stride, nempty).double()
    deconv = OctreeDeconv(4, 3, kernel, stride, nempty).double()
    deconv.weights = conv.weights
    x = features(conv, octree, 4, torch.float64)
    y = features(deconv, octree, 5 - stride, torch.float64)
    (pulled_back,) = torch.autograd.grad(conv(x, octree, 4), x, y)
    assert_close(deconv(y, octree, 5 - stride), pulled_back)
