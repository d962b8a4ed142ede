"""A second design is chosen where it applies, and changes nothing where it declines or fails."""

import dataclasses
import json
import logging
from typing import ClassVar

import pytest
import torch

from ocnn._designs import PLAIN, Config, Design, registry
from ocnn._operands import Job, KernelMap, MapSpec
from ocnn._runtime import Backlog
from ocnn._tuner import candidates, choices, search
from ocnn._tuner.choices import preset_key
from ocnn._tuner.results import cache_key
from ocnn.cli import main
from ocnn.tuning._search import full_search
from tests.kernels.fake_gpu import DEFAULT, FULL, GENERAL, MINE, PRESET, PROBLEM, QUICK, entry
from tests.kernels.test_candidates import HOPPER
from tests.kernels.test_quick_start import run  # noqa: F401

# Two octaves of one bucket. The second design accepts only the upper one.
FEW, MANY = 2**15, 2**15 + 1
RULES = """format = 1
devices = ["sm_90"]
[[rule]]
design = "wide"
min_channels = 64
min_taps = 2
default = { depth = 2 }
quick = [{ depth = { min = 3 } }]
"""


@dataclasses.dataclass(frozen=True)
class WideConfig(Config):
    design = "wide"
    allowed: ClassVar = {"depth": range(1, 5)}

    depth: int = 1


class Wide(Design):
    name, version, config_type = "wide", 1, WideConfig

    def accepts(self, problem, rows, gpu):
        return rows > FEW

    def fit(self, config, problem, gpu):
        return config

    def is_feasible(self, config, problem, gpu):
        return config.depth < 4

    def launcher(self, problem, config, gpu, norm_dtype):
        return PLAIN.launcher(problem, config, gpu, norm_dtype)  # The fake one, for any config.


WIDE_DEFAULT, WIDE_BEST = WideConfig(2), WideConfig(3)


@pytest.fixture(autouse=True)
def wide(world, tmp_path, monkeypatch):
    """Adds the design and its rules. Its configs are faster than any of the plain design."""
    (tmp_path / "wide.toml").write_text(RULES)
    design, rules, plain_ms = Wide(), candidates._shipped_rules(), search.gpu_ms
    monkeypatch.setattr(registry, "DESIGNS", (PLAIN, design))
    rules = candidates._read(tmp_path / "wide.toml") + rules
    monkeypatch.setattr(candidates, "_shipped_rules", lambda: rules)

    def gpu_ms(call, *args):
        return 0.01 / call().depth if call().design == "wide" else plain_ms(call, *args)

    monkeypatch.setattr(search, "gpu_ms", gpu_ms)
    return design


@pytest.fixture
def preset(world):
    world.presets[preset_key(PROBLEM, 8)] = {"config": PRESET.to_mapping()}


def released(config, kind="full"):
    key = f"{cache_key(PROBLEM, 8)} kernels=1aec3063d8f3"
    return {HOPPER.name: {key: {"config": config.to_mapping(), "search": kind}}}


@pytest.mark.parametrize("order", [(FEW, MANY), (MANY, FEW)])
def test_a_preset_serves_only_where_the_design_declines(order, world, preset):
    assert {rows: world.choose(rows) for rows in order} == {FEW: PRESET, MANY: WIDE_DEFAULT}
    assert not world.timed


def test_a_preset_that_beat_the_design_stays(world, wide, tmp_path):
    job = Job(PROBLEM, MANY, (torch.ones(1),))
    result = search.search_configs(job, "quick", (PLAIN, wide))
    choices.save_presets(tmp_path / "p.json", HOPPER, [(job, result._replace(config=PRESET, ms=0))])
    world.presets |= json.loads((tmp_path / "p.json").read_text())["devices"]["sm_90"]
    assert world.choose(MANY) == PRESET


def test_the_filters_of_a_rule_hold(wide):
    for problem in PROBLEM._replace(c_in=32), PROBLEM._replace(taps=1):
        assert candidates.default_config(problem, HOPPER, (PLAIN, wide)).design == "plain"


def test_one_search_serves_both_octaves_until_the_version_changes(world, wide, capsys):
    assert world.choose(MANY) == WIDE_BEST
    world.restart()
    assert (world.choose(MANY), world.choose(FEW), world.timed) == (WIDE_BEST, QUICK, [])
    main(["info"])
    assert "wide depth=3, 0.003 ms" in capsys.readouterr().out
    wide.version = 2
    world.restart()
    assert world.choose(MANY) == WIDE_BEST and world.timed


@pytest.mark.parametrize("rows", [MANY, 4 * MANY])
def test_a_search_below_the_threshold_does_not_hide_the_design(rows, world):
    assert (world.choose(FEW), world.choose(rows)) == (QUICK, WIDE_BEST)


def test_a_quick_result_replaces_a_full_one_of_an_earlier_version(world, wide, monkeypatch):
    monkeypatch.setenv("OCNN_AUTOTUNE", "full")
    world.choose(MANY)
    monkeypatch.setenv("OCNN_AUTOTUNE", "quick")
    wide.version = 2
    for is_searched in True, False:
        world.restart()
        assert (world.choose(MANY), bool(world.timed)) == (WIDE_BEST, is_searched)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("fault", ["import", "load"])
@pytest.mark.parametrize("source", ["preset", "default", "search", "cache"])
def test_a_failing_design_leaves_the_plain_choice(
    source, fault, world, wide, request, monkeypatch, caplog
):
    caplog.set_level(logging.INFO, "ocnn.designs")
    if source == "preset":
        request.getfixturevalue("preset")
    elif source == "default":
        monkeypatch.setenv("OCNN_AUTOTUNE", "off")
    elif source == "cache":
        world.choose(MANY)
        world.restart()
    if fault == "import":
        wide.launcher = lambda *_: __import__("ocnn._designs.absent")
    else:
        world.broken = {WIDE_DEFAULT, WIDE_BEST}
    want = {"preset": PRESET, "default": DEFAULT}.get(source, QUICK)
    assert world.choose(MANY) == want
    logged = len(caplog.records)
    world.tuner.forget()
    assert world.choose(MANY) == world.choose(2 * MANY) == want
    assert len(caplog.records) == logged > 0


def test_a_kernel_that_cannot_be_looked_up_is_left_to_fail_on_loading():
    assert Backlog().missing([object()], HOPPER) == []


@pytest.mark.parametrize("has_default, fails", [(False, False), (True, False), (False, True)])
def test_the_plain_design_stands_in(has_default, fails, run, preset):  # noqa: F811
    run.compiled |= {DEFAULT} if has_default else set()
    run.broken = {WIDE_DEFAULT} if fails else set()
    want = [DEFAULT if has_default else GENERAL, PRESET if fails else WIDE_DEFAULT]
    assert run.work(30, rows=MANY) == want


def test_preparing_compiles_both_sides_of_the_threshold(run, preset):  # noqa: F811
    run.choose(100)
    run.tuner.settle_for_any_rows()
    assert run.batches == [{DEFAULT, PRESET, WIDE_DEFAULT}]


def test_deterministic_mode_takes_each_octaves_default(world, preset, monkeypatch):
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    assert (world.choose(FEW), world.choose(MANY)) == (DEFAULT, WIDE_DEFAULT)


def test_a_users_file_keeps_its_effect(wide, tmp_path, monkeypatch):
    def with_rule(name, text):
        (tmp_path / name).write_text(f"format = 1\n[[rule]]\n{text}")
        monkeypatch.setenv("OCNN_AUTOTUNE_CANDIDATES", str(tmp_path / name))
        found = candidates.list_candidates(PROBLEM, HOPPER, "full", (PLAIN, wide))
        default = candidates.default_config(PROBLEM, HOPPER, (PLAIN, wide))
        return default.design, {config.design for config in found}

    assert with_rule("a", "default = { stages = 2 }") == ("plain", {"plain", "wide"})
    assert with_rule("b", "quick = []") == ("wide", {"plain"})
    assert with_rule("c", "quick = []\n[[rule]]\ndesign = 'wide'") == ("wide", {"plain", "wide"})


def test_a_released_result_stays_in_force_until_a_full_search(world, own_cache, monkeypatch):
    own_cache.write_text(json.dumps({"format": 1, "devices": released(MINE)}))
    monkeypatch.setattr(full_search, "user_cache", world.cache)
    monkeypatch.setattr(full_search, "gpu_of", lambda device: HOPPER)
    few, many = (full_search._Task(PROBLEM, 8, rows, None, None) for rows in (FEW, MANY))
    assert world.choose(MANY) == MINE
    assert full_search._saved(few) and not full_search._saved(many)

    result = search.search_configs(Job(PROBLEM, MANY, (torch.ones(1),)), "full", many.designs)
    world.cache.record(PROBLEM, 8, HOPPER, result)
    assert full_search._saved(many)
    world.restart()
    assert (world.choose(MANY), world.choose(FEW)) == (WIDE_BEST, FULL)
    saved = json.loads(own_cache.read_text())["devices"][HOPPER.name]
    assert saved == released(MINE)[HOPPER.name] | {cache_key(PROBLEM, 8): result.to_entry()}

    world.cache.load(released(PRESET))
    assert world.choose(MANY) == PRESET


@pytest.mark.parametrize("kind, want", [("full", MINE), ("quick", PRESET)])
def test_a_new_quick_result_hides_only_a_released_quick_one(kind, want, world):
    world.cache.load({HOPPER.name: released(MINE, kind)[HOPPER.name] | entry(PRESET)})
    assert world.choose(FEW) == want


@pytest.mark.parametrize("plan_ms, winner", [(4, "wide"), (12, "plain")])
def test_a_search_counts_plans_and_leaves_none(plan_ms, winner, wide, monkeypatch):
    """The launches take 2 ms in the plain design and 1 ms in the other."""
    spent = []

    def build(table, spec):
        spent.append(plan_ms)

    def launch(self, x, kernel_map):
        spent.append(1 if self.config.design == "wide" else 2)
        if self.config.design == "wide":
            kernel_map.plan(build)

    def gpu_ms(call, *_):
        call()
        spent.clear()
        call()
        return sum(spent)

    monkeypatch.setattr(type(registry.launcher_for(PROBLEM, DEFAULT, HOPPER)), "__call__", launch)
    monkeypatch.setattr(search, "gpu_ms", gpu_ms)
    kernel_map = KernelMap(torch.zeros(1, 27, dtype=torch.int32), MapSpec(1, 1, 27))
    job = Job(PROBLEM, MANY, (torch.ones(1), kernel_map))
    result = search.search_configs(job, "quick", (PLAIN, wide), is_right=lambda _: True)
    assert (result.config.design, result.ms) == (winner, min(2, 1 + plan_ms / 8))
    assert not kernel_map._plans._entries
