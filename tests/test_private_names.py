"""Private names of PyTorch and Triton: each works as we use it, and all live in one module."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from ocnn._runtime import private

ROOT = Path(__file__).parents[1]
HOME = ROOT / "ocnn/_runtime/private_names.py"
LAZY = [*private._PATHS, *private._MAKERS]
# A build for the CPU lacks these, and only declares them.
CUDA_ONLY = [name for name, path in private._PATHS.items() if ":_cuda_" in path]


@pytest.mark.parametrize("name", LAZY)
def test_a_name_exists_and_is_looked_up_once(name):
    path = private._PATHS.get(name, "")
    if path.startswith("triton"):
        pytest.importorskip("triton")
    if name in CUDA_ONLY and not torch.backends.cuda.is_built():
        declarations = (Path(torch.__file__).parent / "_C/__init__.pyi").read_text("utf-8")
        assert f"def {path.partition(':')[2]}(" in declarations
    else:
        assert getattr(private, name) is vars(private)[name]


def test_a_missing_name_is_an_error_that_gives_it(monkeypatch):
    monkeypatch.setitem(private._PATHS, "gone", "torch._C:_gone")
    with pytest.raises(ImportError, match=r"needs torch\._C\._gone, .* Upgrade ocnn"):
        _ = private.gone
    assert not hasattr(private, "unknown")


def test_the_attributes_of_tensors():
    x = torch.zeros(3)
    view = x[1:].add_(1)
    assert private.version_of(x) == private.version_getter(x) == 1
    assert private.versions_of([view, x.clone()]) == [1, 0]
    assert private.base_of(view) is private.base_of(x) is x
    with private.preserving_version(x):
        x.add_(1)
    assert private.version_of(x) == 1
    with torch.inference_mode():
        with pytest.raises(RuntimeError):
            private.version_of(torch.zeros(1))
        with private.InferenceMode(False):
            assert not torch.zeros(1).is_inference()


def test_the_attributes_of_modules():
    norm = nn.BatchNorm1d(2)
    assert private.children_of(nn.Sequential(norm, norm)) == {"0": norm, "1": norm}
    assert vars(nn.Sequential(norm))[private.CHILDREN] == {"0": norm}
    assert vars(norm)[private.PARAMETERS]["weight"] is norm.weight
    assert vars(norm)[private.BUFFERS]["running_var"] is norm.running_var
    assert all(issubclass(c, private.BatchNormBase) for c in (nn.BatchNorm1d, nn.SyncBatchNorm))
    assert getattr(torch.compile(norm, backend="eager"), private.COMPILED_ORIGINAL) is norm
    identity = nn.Identity()
    vars(identity)[private.CALL_OVERRIDE] = lambda x: x + 1
    assert (identity(1), getattr(identity, private.USUAL_CALL)(1)) == (2, 1)


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_every_kind_of_hook_is_seen(kind):
    layer = nn.Identity()
    with getattr(layer, f"register_{kind}_hook")(print):
        assert any(private.hooks_in(vars(layer)))
    with getattr(nn.modules.module, f"register_module_{kind}_hook")(print):
        assert any(private.global_hooks)
    assert not any(private.hooks_in(vars(layer))) and not any(private.global_hooks)


def test_the_operators():
    tensors, ones = [torch.empty(2)], [torch.ones(2)]
    private.foreach_zero_(tensors)
    private.foreach_lerp_(tensors, ones, 0.25)
    (copy,) = private.foreach_mul(tensors, 1)
    private.foreach_copy_(tensors, ones)
    assert (copy.tolist(), tensors[0].tolist()) == ([0.25, 0.25], [1, 1])
    private.check(True)
    with pytest.raises(RuntimeError):
        private.check(False)
    with pytest.raises(RuntimeError, match="our words"):
        private.assert_async(torch.tensor(False), "our words")


def test_transforms_are_seen_and_can_be_left():
    def transformed(x):
        assert private.are_transforms_active() and private.is_wrapped_by_transform(x)
        with private.without_transforms():
            assert not private.are_transforms_active()
        return x

    torch.vmap(transformed)(x := torch.ones(2))
    assert not private.is_wrapped_by_transform(x) and private.dual_level() == -1
    with forward_ad.dual_level():
        assert private.dual_level() == 0


def test_a_backward_pass_tells_how_it_runs():
    x, seen = torch.ones(2, requires_grad=True), []
    y = x * 2
    y.register_hook(lambda g: seen.append((private.is_graph_kept(), private.is_legacy_batched(g))))
    torch.autograd.grad(y, x, torch.eye(2), retain_graph=True, is_grads_batched=True)
    torch.autograd.grad(y, x, torch.ones(2))
    assert seen == [(True, True), (False, False)]
    assert private.saved_tensors_hooks(True) is None
    with torch.autograd.graph.save_on_cpu():
        assert private.saved_tensors_hooks(True)
    assert torch.autograd.Function.__mro__[1] is private.FunctionBase


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_a_trace_can_be_paused():
    def traced(x):
        state = private.get_tracing_state()
        private.set_tracing_state(None)
        assert not torch.jit.is_tracing()
        private.set_tracing_state(state)
        return x + 1

    assert "aten::add" in str(torch.jit.trace(traced, torch.ones(1), check_trace=False).graph)


def test_modes_are_seen_and_can_be_left():
    class Refusing(TorchFunctionMode):
        def __torch_function__(self, *args):
            raise KeyError

    with torch.device("cpu"), Refusing() as mode:
        assert private.count_function_modes() == 2
        assert isinstance(private.function_mode_at(0), private.DeviceMode)
        with private.DisableTorchFunction():
            torch.ones(1)
        assert private.pop_function_mode() is mode
        private.push_function_mode(mode)
        with pytest.raises(KeyError):
            torch.ones(1)
    with FlopCounterMode(display=False) as counter:
        assert private.count_dispatch_modes() == 1
        for leaving in private.without_dispatch_modes, private.DisableTorchDispatch:
            with leaving():
                torch.eye(2) @ torch.eye(2)
    assert counter.get_total_flops() == private.count_dispatch_modes() == 0


def test_a_tensor_without_memory_can_become_another():
    class Hollow(torch.Tensor):
        __torch_function__ = nn.Parameter.__torch_function__
        __torch_dispatch__ = classmethod(lambda *args, **kwargs: NotImplemented)

    keys = private.DispatchKeySet(key := private.parse_dispatch_key("DeferredInit"))
    hollow = private.make_wrapper_subclass(Hollow, (2, 3), _extra_dispatch_keys=keys)
    assert hollow.shape == (2, 3) and not torch.overrides.has_torch_function([hollow])
    assert torch._C._dispatch_keys(hollow).has(key)
    with private.ExcludeDispatchKeys(keys):
        assert torch._C._dispatch_tls_is_dispatch_key_excluded(key)
    private.forbid_data_ptr(hollow)
    with pytest.raises(RuntimeError, match="data pointer"):
        hollow.data_ptr()
    a, b = torch.zeros(1), torch.ones(2)
    assert private.use_count(a) == 1
    private.swap_tensor_impl(a, b)
    assert a.tolist() == [1, 1]


def test_guards_notice_all_but_values():
    x = torch.zeros(2, 2)
    guards = private.TensorGuards(x, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    assert guards.check(x + 1)
    assert not any(map(guards.check, [x[:1], x.t(), x.double(), x.clone().requires_grad_()]))


def test_the_compiler_can_be_kept_out_of_a_function():
    def skipped(x):
        return x + torch.compiler.is_compiling()

    def outer(x):
        return private.call_uncompiled(lambda y: y + torch.compiler.is_compiling(), y=x)

    strategy = private.FrameStrategy(private.FrameAction.SKIP, private.FrameAction.DEFAULT)
    private.set_frame_strategy(skipped.__code__, strategy)
    for function in skipped, outer:
        assert torch.compile(function, backend="eager")(torch.zeros(1)) == 0


def test_the_attributes_of_triton():
    gluon = pytest.importorskip("triton.experimental.gluon.language")
    assert all(hasattr(one, private.MAKE_IR) for one in (private.TritonSource, private.GluonSource))
    assert {"reinterpret", private.OLD_REINTERPRET} & {*dir(gluon.shared_memory_descriptor)}
    assert private.TritonTarget("cuda", 90, 32).arch == 90


@pytest.mark.gpu
def test_the_names_for_cuda():
    device, pool = private.current_device(), torch.cuda.graph_pool_handle()
    assert device == torch.cuda.current_device()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert private.current_raw_stream(device) == stream.cuda_stream
        private.sleep_on_gpu(1000)
    private.begin_allocating_to_pool(device, pool)
    x = private.empty_strided_cuda((2, 3), (3, 1), torch.float16)
    private.end_allocating_to_pool(device, pool)
    assert (x.shape, x.dtype, x.get_device()) == ((2, 3), torch.float16, device)
    assert any(tuple(s["segment_pool_id"]) == pool for s in torch.cuda.memory_snapshot())
    del x
    private.release_pool(device, pool)


# PyTorch itself needs some of the names, so they are hidden from ocnn's one way to them.
WITHOUT_THE_NAMES = """
import pkgutil, sys, torch

def find(path, find=pkgutil.resolve_name):
    if path not in spared:
        raise AttributeError(path)
    return find(path)

spared, pkgutil.resolve_name = [], find
import ocnn
from ocnn._runtime import private

assert not vars(private).keys() & {*private._PATHS, *private._MAKERS}
assert not {"triton", "torch._dynamo"} & sys.modules.keys()
spared.append(private._PATHS["are_transforms_active"])  # Every autograd function asks this too.
octree = ocnn.octree.Octree.from_points(torch.rand(100, 3), depth=5)
data = octree.get_input_feature("L", nempty=True)
model = ocnn.graphed(ocnn.models.UNet(3, 10, nempty=True))
assert model(data, octree, octree.depth, octree.query_points).shape == (100, 10)
"""


def test_the_import_and_a_forward_pass_on_the_cpu_survive_without_them():
    subprocess.run([sys.executable, "-c", WITHOUT_THE_NAMES], cwd=ROOT, check=True)


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


# The private attributes of PyTorch's objects, which no path in the source marks as PyTorch's.
ATTRIBUTES = {
    *filter(is_private, [*dir(torch.Tensor), *dir(nn.Module())]),
    *(value for name, value in vars(private).items() if name.isupper() and type(value) is str),
}


def private_uses(source):
    """The private names of PyTorch and Triton in some code."""
    nodes, paths, own = list(ast.walk(ast.parse(source))), {}, set()
    for node in nodes:
        if isinstance(node, ast.Import):
            paths |= {alias.asname or alias.name: alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            paths |= {a.asname or a.name: f"{node.module}.{a.name}" for a in node.names}
        elif isinstance(node, ast.ClassDef):
            own |= {method.name for method in node.body if isinstance(method, ast.FunctionDef)}
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            own.add(node.attr)
    theirs = {n: p for n, p in paths.items() if p.split(".")[0] in ("torch", "triton")}
    found = {part for path in theirs.values() for part in path.split(".") if is_private(part)}
    for node in nodes:
        if isinstance(node, ast.Attribute):
            is_theirs = ast.unparse(node).split(".")[0] in theirs and is_private(node.attr)
            if is_theirs or node.attr in ATTRIBUTES - own:
                found.add(node.attr)
        elif isinstance(node, ast.Constant) and node.value in ATTRIBUTES - own:
            found.add(node.value)
    return found


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import torch; torch.cuda._sleep(1)", {"_sleep"}),
        ("from torch.autograd import forward_ad as ad; ad._current_level", {"_current_level"}),
        ("from triton.experimental.gluon._runtime import GluonASTSource", {"_runtime"}),
        ("x._version, vars(layer)['_buffers']", {"_version", "_buffers"}),
        ("self._buffers = []; self._buffers, self._ours", set()),
    ],
)
def test_the_scan_finds_each_kind_of_use(source, expected):
    assert private_uses(source) == expected


def sources():
    paths = (path for path in (ROOT / "ocnn").rglob("*.py") if path != HOME)
    return {path.relative_to(ROOT).as_posix(): path.read_text("utf-8") for path in paths}


def test_no_other_module_has_a_private_name():
    found = {name: private_uses(text) for name, text in sources().items()}
    assert {name: uses for name, uses in found.items() if uses} == {}


def test_every_name_that_is_read_is_defined():
    """mypy cannot tell, and only a GPU reaches some of them."""
    nodes = (node for text in sources().values() for node in ast.walk(ast.parse(text)))
    attributes = (node for node in nodes if isinstance(node, ast.Attribute))
    read = {node.attr for node in attributes if ast.unparse(node.value) == "private"}
    assert read and read <= {*vars(private), *LAZY}
