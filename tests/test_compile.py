"""Models under torch.compile, torch.export, checkpointing and torch.func."""

import copy
import gc
import io
import re
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from ocnn import models, modules, nn
from ocnn._geometry import named_geometry
from ocnn.nn.octree_conv_t import octree_conv_triton
from ocnn.octree._levels import neighbors, octree_map
from tests.layers.support import both_modes, build, clouds, features, queries
from tests.tolerances import assert_close, assert_each_close

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

DEPTH = 5
BATCHES = [(300, 120), (150, 410, 90)]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.fixture
def built_tables(monkeypatch):
    """Lists (depth, kernel, stride, nempty) for each table that is built."""
    built, build_table = [], neighbors._build_table

    def record(level, geometry, nempty):
        built.append((level.depth, geometry.name, geometry.stride[0], nempty))
        return build_table(level, geometry, nempty)

    monkeypatch.setattr(neighbors, "_build_table", record)
    return built


class SmallUNet(models.UNet):
    def config_network(self):
        super().config_network()
        self.encoder_channel, self.decoder_channel = [4, 6], [6, 5]
        self.encoder_blocks, self.decoder_blocks = [1], [1]
        self.head_channel = 7


def scene(sizes, nempty, device="cpu", dtype=torch.float64):
    """Features, their octree, the depth, and query points."""
    samples = clouds(sizes, seed=sum(sizes))
    octree = build(samples, DEPTH).to(device)
    return features(octree, DEPTH, nempty, dtype=dtype), octree, DEPTH, queries(samples).to(device)


def compile_whole(function):
    return torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)


def step(function, model, data, *rest):
    """The output, and a list of the gradients of the input and of each parameter."""
    data = data.detach().requires_grad_()
    out = function(data, *rest)
    grads = torch.autograd.grad(out.sin().sum(), [data, *model.parameters()])
    return out, grads


def assert_same_step(function, model, *inputs):
    (got, got_grads), (want, want_grads) = (step(f, model, *inputs) for f in (function, model))
    assert_each_close([got, *got_grads], [want, *want_grads])


def assert_one_graph_serves_all(model, nempty, device, arguments):
    model = model.to(device, torch.float64)
    compiled = compile_whole(model)
    first, second = (scene(sizes, nempty, device)[:arguments] for sizes in BATCHES)
    assert_same_step(compiled, model, *first)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_step(compiled, model, *first)  # now with its tables cached
        assert_same_step(compiled, model, *second)


@pytest.mark.parametrize(("interp", "nempty"), [("nearest", True), ("linear", False), (None, True)])
def test_one_graph_of_a_unet_serves_every_octree(device, interp, nempty):
    model = SmallUNet(3, 2, interp or "linear", nempty)
    assert_one_graph_serves_all(model, nempty, device, arguments=4 if interp else 3)


@both_modes
def test_one_graph_of_a_resnet_serves_every_octree(device, nempty):
    model = models.ResNet(3, 2, 1, 2, nempty, dropout=0)
    assert_one_graph_serves_all(model, nempty, device, arguments=3)


class OtherLayers(torch.nn.Module):
    def __init__(self, nempty):
        super().__init__()
        self.nempty = nempty
        self.depthwise = nn.OctreeDWConv(3, nempty=nempty, use_bias=True)
        self.norm = nn.OctreeGroupNorm(3, 1, nempty)
        self.down = nn.OctreeConv(3, 4, 3, 2, nempty, use_bias=True)
        self.upsample = nn.OctreeUpsample("linear", nempty)
        self.block = modules.OctreeResBlocks(4, 4, 1, 1, nempty, use_checkpoint=True)

    def forward(self, data, octree, depth):
        data = data + octree.get_input_feature("L", self.nempty)
        data = self.norm(self.depthwise(data, octree, depth), octree, depth)
        data = self.upsample(self.down(data, octree, depth), octree, depth - 1)
        data = nn.octree_avg_pool(data, octree, depth, "311", 1, self.nempty)
        return self.block(data, octree, depth)


def test_other_layers_and_a_checkpointed_block_compile():
    assert_one_graph_serves_all(OtherLayers(nempty=True), True, "cpu", arguments=3)


def two_convolutions():
    return modules.OctreeResBlock2(3, 3, nempty=True).double()


def test_a_layer_of_any_size_and_dilation_compiles():
    layer = nn.OctreeConv(3, 2, (5, 2, 11), nempty=True, dilation=(1, 2, 1))
    assert_one_graph_serves_all(layer, True, "cpu", arguments=3)


def test_compiled_and_eager_calls_share_one_table(built_tables):
    model, (data, octree, depth, _) = two_convolutions(), scene(BATCHES[0], True)
    assert_same_step(compile_whole(model), model, data, octree, depth)
    assert built_tables.count((depth, "333", 1, True)) == 1


def test_the_backward_pass_outlives_the_octree(built_tables):
    model, (data, octree, depth, _) = two_convolutions(), scene(BATCHES[0], True)
    compiled, want = compile_whole(model), step(model, model, data, octree, depth)
    step(compiled, model, data, octree, depth)
    tables = []

    def run(data):
        temporary = copy.deepcopy(octree)
        out = compiled(data, temporary, depth)
        tables.append(weakref.ref(neighbors.neighbor_table(temporary, depth, nempty=True)))
        tables.append(weakref.ref(temporary.children[depth]))
        built_tables.clear()
        return out

    assert_each_close(step(run, model, data)[1], want[1])
    assert built_tables == [(depth, "333", 1, True)]
    gc.collect()
    assert [table() for table in tables] == [None, None]


def test_an_edit_in_place_is_never_missed():
    layer, (data, octree, depth, _) = nn.OctreeConv(3, 2, nempty=True), scene(BATCHES[0], True)
    compiled = compile_whole(layer.double())
    compiled(data, octree, depth)
    octree.children[depth][octree.nempty_index(depth)[-1]] = -1
    with pytest.raises(ValueError, match="after editing `children` in place"):
        compiled(data, octree, depth)
    octree.nempty_index(depth)
    assert_same_step(compiled, layer, data[:-1], octree, depth)


def test_a_wrong_row_count_keeps_its_message_under_dynamic_shapes():
    layer, (data, octree, depth, _) = nn.OctreeConv(3, 2, nempty=True), scene(BATCHES[0], True)
    compiled = torch.compile(layer.double(), dynamic=True, backend="eager")
    compiled(data, octree, depth)
    with pytest.raises(ValueError, match=rf"shape \({len(data)}, channels\).*\({len(data) - 1}, 3"):
        compiled(data[:-1], octree, depth)


def test_a_level_that_was_assigned_is_counted_at_a_graph_break():
    layer, (data, octree, depth, _) = nn.OctreeConv(3, 2, nempty=True), scene(BATCHES[0], True)
    last = int(octree.nnum_nempty[depth]) - 1
    octree.children[depth] = octree.children[depth].where(octree.children[depth] < last, -1)
    compiled = torch.compile(layer.double(), backend="aot_eager")
    assert_same_step(compiled, layer, data[:-1], octree, depth)


def test_a_compiled_function_may_build_and_grow_octrees():
    layer, samples = nn.OctreeConv(1, 2).double(), clouds()

    def run(data):
        octree = build(samples, 3)
        octree.octree_split(octree.children[3] % 2 == 0, 3)
        octree.octree_grow(4)
        return layer(data.expand(octree.keys[4].shape[0], 1), octree, 4)

    compiled = torch.compile(run, backend="aot_eager")
    data = torch.randn(1, 1, dtype=torch.float64)
    assert_close(compiled(data), run(data))


def test_the_example_in_the_docs_serves_a_batch_too(pytestconfig):
    page = (pytestconfig.rootpath / "docs" / "compiling.md").read_text()
    names = {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    with torch.compiler.set_stance("fail_on_recompile"):
        data, octree, depth, _ = scene(BATCHES[0], True, dtype=torch.float32)
        assert_close(names["compiled"](data, octree, depth), names["layer"](data, octree, depth))


@pytest.mark.triton
def test_a_compiled_layer_runs_the_kernels(triton_device, built_tables):
    layer = nn.OctreeConv(3, 2, nempty=True).to(triton_device)
    octree = build(clouds((20, 9)), 3).to(triton_device)
    assert_same_step(compile_whole(layer), layer, features(octree, 3, True), octree, 3)
    assert built_tables == [(3, "333", 1, True)]  # PyTorch would have built those above it too.


@pytest.mark.triton
def test_a_compiled_table_that_repeats_a_row_is_refused_as_in_eager_mode(triton_device):
    table = torch.tensor([[0, 1], [0, 2], [0, -1], [3, 1]], device=triton_device)
    data = torch.randn(4, 4, device=triton_device, requires_grad=True)
    weights = torch.randn(4, 2, 4, device=triton_device)
    compiled = torch.compile(octree_conv_triton, backend="aot_eager")
    with pytest.raises(ValueError, match="names a row twice"):
        compiled(data, weights, None, table).sum().backward()


def test_a_graph_follows_autocast():
    layer, inputs = nn.OctreeConv(3, 2), scene(BATCHES[0], False, dtype=torch.float32)[:3]
    with torch.autocast("cpu", torch.bfloat16):
        got, want = compile_whole(layer)(*inputs), layer(*inputs)
    assert got.dtype == torch.bfloat16 and torch.equal(got, want)


class OnFixedOctree(torch.nn.Module):
    def __init__(self, model, *rest):
        super().__init__()
        self.model, self.rest = model, rest

    def forward(self, data):
        return self.model(data, *self.rest)


def export_and_reload(model, inputs):
    file = io.BytesIO()
    torch.export.save(torch.export.export(model, inputs), file)
    return torch.export.load(file).module()


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*not writable")
@pytest.mark.parametrize("capture", [torch.jit.trace, export_and_reload])
@both_modes
def test_a_unet_is_captured_on_a_fixed_octree(capture, nempty):
    data, *rest = scene(BATCHES[0], nempty)
    model = OnFixedOctree(SmallUNet(3, 2, "nearest", nempty), *rest).double().eval()
    assert_close(capture(model, (torch.randn_like(data),))(data), model(data))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_model_has_the_same_gradients(device, reentrant):
    model = SmallUNet(3, 2, "nearest", True).to(device, torch.float64)
    data, *rest = scene(BATCHES[0], True, device)
    checkpoint(model, data.requires_grad_(), *rest, use_reentrant=reentrant).sin().sum().backward()
    got = [tensor.grad for tensor in (data, *model.parameters())]
    assert_each_close(got, step(model, model, data, *rest)[1])


@pytest.mark.parametrize(
    ("table", "adjoint", "depthwise"),
    [
        (("333", 1, True, False), False, True),
        (("222", 2, False, True), True, False),
    ],
)
def test_the_convolution_operators_pass_opcheck(device, table, adjoint, depthwise):
    (kernel, stride, nempty, padded), octree = table, build().to(device)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.compiler, "is_compiling", lambda: True)
        *recipe, spec = octree_map(octree, 4, named_geometry(kernel, stride), nempty, padded)
    shapes = (spec.sources, 3), (spec.targets, 3), (spec.taps, 1 if depthwise else 3, 3), (3,)
    x, y, weights, bias = (torch.randn(s, device=device, requires_grad=True) for s in shapes)
    rest = (*recipe, *spec[:4], depthwise, True, 10**6, spec.one_to_one, spec.partition)
    convolution = (y if adjoint else x, weights, bias, adjoint, *rest)
    for op, args in (
        (torch.ops.ocnn.convolve, convolution),
        (torch.ops.ocnn.weight_grad, (x, y, *rest)),
    ):
        assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}


def test_the_octree_operators_pass_opcheck(device):
    octree = build().to(device)
    level, rows = (4, octree.keys[4], octree.children[4]), int(octree.nnum_nempty[4])
    for op, args in (("nempty_index", [rows]), ("neighbor_table", ["311", 1, True, rows, 3])):
        results = torch.library.opcheck(getattr(torch.ops.ocnn, op), (*level, *args))
        assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.OctreeConv(3, 2, nempty=True, use_bias=True),
        lambda: nn.OctreeDeconv(3, 2, 2, 2),
        lambda: nn.OctreeDWConv(3),
    ],
    ids=["conv", "deconv", "depthwise"],
)
def test_function_transforms_go_through_a_convolution(device, make):
    layer, octree = make().to(device, torch.float64), build().to(device)
    data, tangent = (features(octree, 3, layer.nempty, dtype=torch.float64) for _ in range(2))

    def loss(data, parameters):
        return torch.func.functional_call(layer, parameters, (data, octree, 3)).sin().sum()

    parameters = dict(layer.named_parameters())
    of_data, of_parameters = torch.func.grad(loss, (0, 1))(data, parameters)
    assert_each_close([of_data, *of_parameters.values()], step(layer, layer, data, octree, 3)[1])
    slope = torch.func.jvp(lambda data: loss(data, parameters), (data,), (tangent,))[1]
    assert_close(slope, (of_data * tangent).sum())
    both = torch.func.vmap(layer, (0, None, None))(torch.stack([data, tangent]), octree, 3)
    assert_close(both[1], layer(tangent, octree, 3))
