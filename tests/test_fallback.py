"""Importing does nothing, and a host whose Triton cannot run says why and uses PyTorch."""

import os
import subprocess
import sys
import types
import warnings
from pathlib import Path

import pytest
import torch

from ocnn import _runtime
from ocnn._backends import ConvOptions, TorchBackend, choose_backend
from ocnn._operands import MapSpec
from ocnn._runtime import route
from ocnn.nn import OctreeConv
from tests.conv.oracle import check_layer, make_octree

GPU = torch.device("cuda", 0)

IMPORT = """
import sys, torch

def refuse(*args, **kwargs):
    raise AssertionError("the import asked about a GPU")

for name in ("is_available", "device_count", "current_device", "_lazy_init"):
    setattr(torch.cuda, name, refuse)
import ocnn, ocnn.nn.kernels.autotuner
ocnn.modules.OctreeResBlock(8, 8)
assert not {"triton", "torchvision", "lightning"} & set(sys.modules)
"""


def test_importing_touches_no_gpu_no_triton_and_no_file(tmp_path):
    places = {"HOME": str(tmp_path), "OCNN_AUTOTUNE_CACHE_PATH": str(tmp_path / "a" / "b.json")}
    run = subprocess.run(
        [sys.executable, "-c", IMPORT],
        cwd=Path(__file__).parents[1],
        env=os.environ | places,
        capture_output=True,
        text=True,
    )
    assert (run.returncode, run.stdout) == (0, ""), run.stderr
    assert not list(tmp_path.iterdir())


def fake_triton(version="3.7.1", start=lambda: None):
    triton = types.ModuleType("triton")
    triton.__version__ = version
    driver = types.SimpleNamespace(active=types.SimpleNamespace(get_current_target=start))
    triton.runtime = types.SimpleNamespace(driver=driver)
    return triton


def fake_probe(load=lambda device: None):
    return types.SimpleNamespace(probe_kernel=lambda: types.SimpleNamespace(load=load))


def no_compiler():
    raise RuntimeError("Failed to find C compiler")


@pytest.fixture
def host(monkeypatch):
    """A mocked host on which the kernels can run."""
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(route, "_probe_triton", route._probe_triton.__wrapped__)
    monkeypatch.setattr("ocnn._backends.backend._reported", set())
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "A card")
    monkeypatch.setitem(sys.modules, "triton", fake_triton())
    monkeypatch.setitem(sys.modules, "ocnn._runtime.probe", fake_probe())


def assert_falls_back_with_one_warning(reason):
    x = types.SimpleNamespace(device=GPU, dtype=torch.float32, is_cuda=True)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        for _ in range(2):
            spec = MapSpec(9, 9, 27)
            backend = choose_backend(route.choose_route(GPU), x, spec, ConvOptions())
            assert isinstance(backend, TorchBackend)
    assert [reason in str(warning.message) for warning in seen] == [True]


@pytest.mark.parametrize(
    ("name", "module", "reason"),
    [
        ("triton", None, "cannot be imported"),
        ("triton", types.ModuleType("triton"), "cannot be imported"),
        ("triton", fake_triton("3.1.0"), "older than 3.6"),
        ("triton", fake_triton(start=no_compiler), "C compiler"),
        ("ocnn._runtime.probe", None, "upgrade ocnn"),
        ("ocnn._runtime.probe", fake_probe(load=lambda device: 1 / 0), "cannot build a kernel"),
    ],
    ids=["absent", "a mere folder", "old", "no compiler", "other interfaces", "no build"],
)
def test_an_unusable_triton_costs_one_warning(name, module, reason, host, monkeypatch):
    monkeypatch.setitem(sys.modules, name, module)
    assert_falls_back_with_one_warning(reason)


def test_an_old_card_costs_one_warning(host, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 0))
    assert_falls_back_with_one_warning("compute capability 8.0")


@pytest.mark.parametrize("version", ["3.6.0", "3.10.0+git1a2b", "4.0rc1"])
def test_later_versions_are_used(version, host, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", fake_triton(version))
    assert _runtime.why_not_triton(GPU) is None


def test_cpu_tensors_on_a_gpu_host_run_on_pytorch_in_silence(host):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        check_layer(OctreeConv(3, 3), make_octree(), 4)


@pytest.mark.gpu
def test_a_layer_runs_on_a_gpu_that_is_not_the_current_one():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    with torch.cuda.device(0):
        check_layer(OctreeConv(7, 7), make_octree(device="cuda:1"), 4)
        assert torch.cuda.current_device() == 0
