"""A stand-in for a GPU, on which to test what the tuner chooses."""

import dataclasses
from types import SimpleNamespace

import pytest
import torch

from ocnn._designs import registry
from ocnn._designs.plain.config import PlainConfig
from ocnn._designs.plain.design import Plain
from ocnn._operands import Job, Problem
from ocnn._tuner import choices, search, tuner
from ocnn._tuner.candidates import default_config, list_candidates
from ocnn._tuner.results import UserCache, cache_key
from tests.kernels.test_candidates import HOPPER

PROBLEM = Problem("forward", "float16", 27, 64, 64)
DEFAULT = default_config(PROBLEM, HOPPER)
QUICK, FULL = (list_candidates(PROBLEM, HOPPER, mode)[-1] for mode in ("quick", "full"))
MINE, PRESET, ANY, GENERAL = (PlainConfig(stages=stages) for stages in (2, 3, 4, 6))


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("OCNN_AUTOTUNE_CACHE_PATH", str(tmp_path / "cache.json"))
    monkeypatch.setenv("OCNN_AUTOTUNE", "quick")
    monkeypatch.setenv("OCNN_QUICK_START", "0")
    return tmp_path / "cache.json"


@pytest.fixture
def world(own_cache, monkeypatch):
    """A GPU on which a launcher returns its config, and the later candidates are the faster."""
    pytest.importorskip("triton")
    world = SimpleNamespace(timed=[], broken=set(), too_big=set(), presets={}, recording=False)

    @dataclasses.dataclass(frozen=True)
    class Launcher:
        config: object

        @property
        def kernels(self):
            return (self.config,)

        def __call__(self, *args):
            return self.config

    def gpu_ms(call, device, repeats):
        world.timed.append(call())
        if call() in world.too_big:
            raise torch.OutOfMemoryError
        return 1 / (1 + list_candidates(PROBLEM, HOPPER, "full").index(call()))

    def load(wanted, device):
        return {kernel: OSError("does not fit") for kernel in wanted if kernel in world.broken}

    def restart():
        registry.launcher_for.cache_clear()
        world.cache = UserCache()
        world.tuner = tuner.Tuner(world.cache)
        world.timed.clear()

    for module in (tuner, search):
        monkeypatch.setattr(module, "gpu_of", lambda device: HOPPER)
    monkeypatch.setattr(search, "gpu_ms", gpu_ms)
    monkeypatch.setattr(tuner, "is_recording", lambda device: world.recording)
    monkeypatch.setattr(Plain, "launcher", lambda self, problem, config, *_: Launcher(config))
    monkeypatch.setattr(Plain, "general_launcher", lambda *_: Launcher(GENERAL))
    monkeypatch.setattr(registry, "load_all", load)
    monkeypatch.setattr(choices, "_presets", lambda: {"sm_90": world.presets})
    world.restart = restart
    monkeypatch.setattr(registry, "DESIGNS", (registry.PLAIN,))
    world.choose = lambda rows=50_000: world.tuner.launcher(Job(PROBLEM, rows, (torch.ones(1),)))()
    restart()
    yield world
    registry.launcher_for.cache_clear()


def entry(config, bucket=8):
    return {cache_key(PROBLEM, bucket): {"config": config.to_mapping(), "search": "quick"}}
