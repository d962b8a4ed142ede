"""Arguments, errors, conversion and the choice of backend."""

import copy
import math
import pickle
import warnings

import pytest
import torch

import ocnn
from ocnn.nn import OctreeConv, OctreeConvTriton, OctreeDeconv, convert_conv_triton
from ocnn.nn.octree_conv import octree_conv, octree_deconv
from ocnn.nn.octree_dwconv import octree_dwconv
from tests.conv.oracle import check_layer, dense, features, make_octree
from tests.tolerances import assert_close


@pytest.mark.parametrize("size", [3, [3], (3,), (3, 3, 3), "333", torch.tensor([3, 3, 3])])
def test_spellings_of_a_kernel_size(size):
    layer = OctreeConv(2, 4, size)
    assert (layer.kernel, layer.kernel_size, layer.weights.shape) == ("333", [3] * 3, (27, 2, 4))


@pytest.mark.parametrize(
    "arguments, words",
    [
        ({"kernel_size": 333}, "kernel_size 333"),
        ({"kernel_size": [3, 3, 3, 3]}, "kernel_size"),
        ({"dilation": 0}, "dilation 0"),
        ({"dilation": 1.5}, "dilation 1.5"),
        ({"kernel_size": []}, "kernel_size"),
        ({"kernel_size": [3.0]}, "kernel_size"),
        ({"stride": 3}, "stride must be 1 or 2"),
        ({"method": "trition"}, "method must be one of"),
        ({"out_channels": 0}, "out_channels must be at least 1"),
        ({"out_channels": 2.5}, "out_channels must be an integer"),
    ],
)
def test_bad_arguments_are_named(arguments, words):
    with pytest.raises((ValueError, TypeError), match=words):
        OctreeConv(**{"in_channels": 2, "out_channels": 2} | arguments)


def test_direct_method_is_taken_by_name_only():
    assert OctreeConv(2, 2, direct_method=True).method == "explicit_gemm"
    with pytest.raises(ValueError, match="method must be one of"):
        OctreeConv(2, 2, [3], 1, False, True)


def test_initial_weights_are_one_uniform_draw():
    layer = OctreeDeconv(3, 5, use_bias=True)
    torch.manual_seed(0)
    bound = math.sqrt(6 / (27 * 8))
    assert_close(layer.weights, torch.empty(27, 5, 3).uniform_(-bound, bound))
    assert not layer.bias.any()


def test_bad_input_is_refused_with_its_cause():
    octree, layer = make_octree(), OctreeConv(3, 4, nempty=True)
    x = features(layer, octree, 4).detach()
    with pytest.raises(ValueError, match="depth 4 with nempty=True"):
        layer(x[:-1], octree, 4)
    with pytest.raises(AssertionError, match="in_channels"):
        layer(x[:, :2], octree, 4)
    with pytest.raises(TypeError, match=r"\.float\(\)"):
        layer(x.long(), octree, 4)
    with pytest.raises(ValueError, match="no level at depth 5"):
        OctreeDeconv(3, 4, 2, 2, True)(x, octree, 4)
    with pytest.raises(ValueError, match=r"model\.to"):
        copy.deepcopy(layer).to("meta")(x, octree, 4)
    layer.weights = torch.nn.Parameter(torch.zeros(8, 3, 4))
    with pytest.raises(ValueError, match="weights must have shape"):
        layer(x, octree, 4)


@pytest.mark.parametrize("nempty", [False, True])
def test_strided_layers_follow_a_new_split(nempty):
    octree, layer = ocnn.octree.init_octree(3, 2), OctreeDeconv(2, 2, 2, 2, nempty)
    for period in (2, 3):
        octree.octree_split(torch.arange(64) % period == 0, 2)
        if period == 3:
            with pytest.raises(ValueError, match="octree_grow"):
                layer(features(layer, octree, 2), octree, 2)
        octree.octree_grow(3)
        check_layer(layer, octree, 2)


def test_functions_neither_pad_nor_depad():
    octree, conv, deconv = make_octree(), OctreeConv(3, 4, 2, 2), OctreeDeconv(4, 3, 2, 2)
    depthwise = ocnn.nn.OctreeDWConv(3, 2, 2)
    x, occupied = features(conv, octree, 4), octree.children[3] >= 0
    down = octree_conv(x, conv.weights, octree, 4, 3, 4, [2], 2, False, 1000)
    assert_close(down, dense(conv, octree, 4, x, conv.weights)[occupied])
    padded = ocnn.nn.octree_pad(down, octree, 3)
    up = octree_deconv(down, deconv.weights, octree, 3, 4, 3, [2], 2, False, 1000)
    assert_close(up, dense(deconv, octree, 3, padded, deconv.weights))
    each = octree_dwconv(x, depthwise.weights, octree, 4, 3, [2], 2, False, 1000)
    assert_close(each, dense(depthwise, octree, 4, x, depthwise.weights)[occupied])


def test_a_used_layer_pickles_and_sees_writes_to_its_weights():
    octree, layer = make_octree(), OctreeConvTriton(3, 4)
    check_layer(layer, octree, 4)
    layer.weights.data.mul_(2)
    check_layer(layer, octree, 4)
    check_layer(pickle.loads(pickle.dumps(layer)), octree, 4)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_tracing_with_a_fixed_octree(device):
    octree, layer = make_octree(device=device), OctreeConv(7, 7).to(device).requires_grad_(False)
    x = features(layer, octree, 4)
    traced = torch.jit.trace(lambda x: layer(x, octree, 4), torch.randn_like(x), check_trace=False)
    assert_close(traced(x), dense(layer, octree, 4, x, layer.weights))


class Doubled(OctreeConv):
    def forward(self, data, octree, depth):
        return 2 * super().forward(data, octree, depth)


def test_conversion_changes_nothing_but_the_kernels():
    shared = OctreeConv(3, 3, method="block_gemm", use_bias=True)
    shared.register_forward_hook(lambda layer, args, out: out + 1)
    others = [OctreeDeconv(3, 3, method="explicit_gemm"), Doubled(3, 3), OctreeConv(3, 3, "311")]
    model = torch.nn.ModuleList([torch.nn.ModuleList([shared]), shared, *others]).eval()
    octree = make_octree()
    x = features(shared, octree, 4)

    def observe():
        layers = [model[0][0], *model[1:]]
        return [layer(x, octree, 4) for layer in layers], model.state_dict(keep_vars=True)

    outputs, state = observe()
    for _ in range(2):
        assert convert_conv_triton(model) is model
        new_outputs, new_state = observe()
        assert all(map(torch.equal, outputs, new_outputs))
        assert list(state) == list(new_state)
        assert all(state[key] is new_state[key] for key in state)
        types = [type(layer) for layer in model[1:]]
        assert types == [OctreeConvTriton, OctreeDeconv, Doubled, OctreeConv]
        assert model[0][0] is model[1]
        assert all(layer.method == "triton" and not layer.training for layer in model[1:])


def test_a_lone_layer_is_converted_too():
    assert type(convert_conv_triton(OctreeConv(2, 2))) is ocnn.nn.OctreeConvT


def test_disable_triton_is_read_at_run_time(monkeypatch):
    octree, layer = make_octree(), OctreeConv(3, 3)
    monkeypatch.setattr(ocnn.nn.octree_conv, "DISABLE_TRITON", True)
    monkeypatch.setattr(
        "ocnn._runtime.route._probe_triton", lambda *_: pytest.fail("asked for Triton")
    )
    check_layer(layer, octree, 4)
    assert OctreeConv(3, 3).method == "block_gemm"


@pytest.mark.gpu
def test_a_gpu_that_falls_back_says_so_once(monkeypatch):
    monkeypatch.setattr("ocnn._backends.backend._reported", set())
    octree = make_octree(device="cuda")
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        for _ in range(2):
            check_layer(OctreeConv(3, 3).double(), octree, 4, torch.float64)
    assert sum("float64" in str(warning.message) for warning in seen) == 1
    with pytest.warns(UserWarning, match="OctreeConvTriton runs on PyTorch.*float64"):
        check_layer(OctreeConvTriton(3, 3).double(), octree, 4, torch.float64)


@pytest.mark.parametrize("make", [OctreeConv, OctreeDeconv, lambda a, _: ocnn.nn.OctreeDWConv(a)])
def test_batched_gradients_equal_one_at_a_time(make, device):
    layer, octree = make(3, 2).to(device), make_octree(device=device)
    inputs = [features(layer, octree, 3), layer.weights]
    out = layer(inputs[0], octree, 3)
    upstream = torch.randn(2, *out.shape, device=device)
    got = torch.autograd.grad(out, inputs, upstream, retain_graph=True, is_grads_batched=True)
    for a, b in zip(got, torch.autograd.grad(out, inputs, upstream[1]), strict=True):
        assert_close(a[1], b)
