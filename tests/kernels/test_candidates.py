"""The candidate files, and that what they offer compiles and fits without a GPU at hand."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ocnn._designs import PLAIN
from ocnn._designs.plain.config import PlainConfig
from ocnn._operands import OPS, PRECISION_DTYPES, Problem
from ocnn._runtime import Gpu
from ocnn._tuner import choices
from ocnn._tuner.candidates import (
    default_config,
    list_candidates,
    smallest_config,
)

GPUS = {
    "sm_80": Gpu("A100", "nvidia", "sm_80", 166_912, 108),
    "sm_86": Gpu("RTX 3090", "nvidia", "sm_86", 101_376, 82),
    "sm_89": Gpu("RTX 4090", "nvidia", "sm_89", 101_376, 128),
    "sm_90": Gpu("H100", "nvidia", "sm_90", 232_448, 132),
    "sm_100": Gpu("B200", "nvidia", "sm_100", 232_448, 148),
    "sm_120": Gpu("RTX 5090", "nvidia", "sm_120", 101_376, 170),
    "gfx942": Gpu("MI300X", "amd", "gfx942", 65_536, 304, 64),
    "gfx90a": Gpu("MI250", "amd", "gfx90a", 65_536, 104, 64),
}
HOPPER = GPUS["sm_90"]
FORWARD = Problem("forward", "float16", 27, 128, 128)


def assert_fits(kernels, gpu):
    for kernel in kernels:
        assert kernel.compile(gpu).metadata.shared <= gpu.shared_memory


# Compiling is slow, so each card takes both ops and both precisions, but not every pair of them.
@pytest.mark.parametrize(
    "architecture, precision, op",
    [
        (architecture, precision, ("forward", "weight_grad")[(card + row) % 2])
        for card, architecture in enumerate(GPUS)
        for row, precision in enumerate(["bfloat16", "tf32"])
    ],
)
def test_quick_candidates_compile_within_shared_memory(architecture, precision, op):
    launchers = pytest.importorskip("ocnn._designs.plain._triton.launchers")
    gpu, problem = GPUS[architecture], Problem(op, precision, 27, 256, 256)
    configs = list_candidates(problem, gpu, "quick")
    assert configs[0] == default_config(problem, gpu) and len(configs) > 1
    assert_fits({launchers.launcher_for(problem, c, gpu).kernels[0] for c in configs}, gpu)


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90", "gfx942"])
def test_every_kernel_compiles(architecture):
    launchers = pytest.importorskip("ocnn._designs.plain._triton.launchers")
    from ocnn._kernels import rows, tiles
    from ocnn._kernels.norm import NormLauncher
    from ocnn._runtime.probe import probe_kernel

    gpu = GPUS[architecture]
    kernels = set(NormLauncher(torch.bfloat16, torch.float32, 96, gpu.multiprocessors).kernels)
    kernels.update(NormLauncher(torch.float16, torch.float32, 64, 132, is_weighted=True).kernels)
    kernels.update([tiles.invert_kernel(), probe_kernel(), rows.count_kernel(torch.float32)])
    for adjoint in (False, True):
        kernels.add(rows.gather_kernel(torch.bfloat16, torch.int64, 8, adjoint))
        kernels.add(rows.gather_kernel(torch.float16, torch.int64, 4, adjoint, 16))
        kernels.add(rows.max_pool_kernel(torch.bfloat16, 8, adjoint))
        kernels.add(rows.mean_kernel(torch.bfloat16, adjoint))
    for problem in [
        Problem("forward", "float16", 8, 7, 96),
        Problem("adjoint", "float32", 8, 96, 7),
        Problem("weight_grad", "float32", 8, 7, 96),
        Problem("weight_grad", "tf32", 8, 128, 128),
        Problem("forward", "tf32", 1, 96, 128),
        Problem("adjoint", "bfloat16", 1, 96, 20),
        Problem("weight_grad", "bfloat16", 1, 20, 96),
        Problem("depthwise", "float16", 8, 48, 48),
        Problem("depthwise_weight_grad", "float16", 8, 1, 48),
    ]:
        config = default_config(problem, gpu)
        kernels.update(launchers.launcher_for(problem, config, gpu).kernels)
        if problem.op == "forward":
            kernels.update(launchers.launcher_for(problem, config, gpu, torch.float32).kernels)
    for op in "forward", "depthwise":
        general = PLAIN.general_launcher(Problem(op, "bfloat16", 8, 5, 5), gpu, default_config)
        kernels.update(general.kernels)
    assert_fits(kernels, gpu)


@given(
    gpu=st.sampled_from(list(GPUS.values())),
    op=st.sampled_from(OPS),
    precision=st.sampled_from(list(PRECISION_DTYPES)),
    channels=st.tuples(st.integers(1, 1100), st.integers(1, 1100)),
)
def test_every_problem_has_candidates_and_the_full_set_holds_the_quick(
    gpu, op, precision, channels
):
    problem = Problem(op, precision, 27, *channels)
    quick, full = (list_candidates(problem, gpu, search) for search in ("quick", "full"))
    assert quick[0] == default_config(problem, gpu)
    assert set(quick) <= set(full)
    assert PLAIN.is_feasible(smallest_config(problem, gpu), problem, gpu)


def test_blocks_are_fitted_to_the_channels():
    def blocks(c_in, c_out):
        config = default_config(FORWARD._replace(c_in=c_in, c_out=c_out), HOPPER)
        return config.block_in, config.block_out

    assert [blocks(96, 96), blocks(8, 160), blocks(192, 192)] == [(32, 96), (16, 80), (64, 96)]
    assert blocks(48, 48) == (64, 48)  # Two blocks of 32 would be padded as much.


def test_less_shared_memory_prunes_candidates():
    small = HOPPER._replace(shared_memory=64 * 1024)
    assert set(list_candidates(FORWARD, small, "full")) < set(
        list_candidates(FORWARD, HOPPER, "full")
    )


@pytest.fixture
def own_file(tmp_path, monkeypatch):
    monkeypatch.setenv("OCNN_AUTOTUNE_CANDIDATES", str(tmp_path / "own.toml"))
    return tmp_path / "own.toml"


def test_a_users_file_comes_first_and_expands_ranges(own_file):
    own_file.write_text(
        'format = 1\r\ndevices = ["H100"]\r\n[[rule]]\r\nops = "forward"\r\n'
        "quick = [{ stages = { min = 2, max = 3 }, warps = [4, 8] }]\r\n",
        encoding="utf-8-sig",
    )
    default, *others = list_candidates(FORWARD, HOPPER, "quick")
    assert [(c.stages, c.warps) for c in others] == [(2, 4), (2, 8), (3, 4), (3, 8)]
    assert list_candidates(FORWARD, HOPPER._replace(name="H200"), "quick")[:2] != [
        default,
        others[0],
    ]


@pytest.mark.parametrize(
    "text, words",
    [
        ("", "format = 1"),
        ("format = = 1", "line 1"),
        ("format = 1\n[[rule]]\nop = 'forward'", "'op' is not a valid key"),
        ("format = 1\n[[rule]]\nquick = [{ wraps = 4 }]", "'wraps' is not a valid config field"),
        ("format = 1\n[[rule]]\ndesign = 'plane'", "'plane' is not a valid design"),
        ("format = 1\n[[rule]]\nquick = [{ warps = 3 }]", "warps is 3"),
        ("format = 1\n[[rule]]\nquick = [{ warps = { min = 99 } }]", "no valid value"),
        ("format = 1\n[[rule]]\ndefault = { warps = [2, 4] }", "one config"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(text, words, own_file):
    own_file.write_text(text)
    with pytest.raises(ValueError, match=rf"own\.toml.*{words}"):
        list_candidates(FORWARD, HOPPER, "quick")


def test_shipped_presets_are_valid_and_found_at_any_row_count():
    entries = choices._presets()["sm_90"]
    for key, entry in entries.items():
        op, kind, shape, bucket = key.split()
        problem = Problem(op, kind.replace("half", "bfloat16"), *map(int, shape.split("x")))
        found = choices.find_preset(problem, int(bucket.split("^")[1]), HOPPER)
        assert found == PlainConfig(**entry["config"])
    assert choices.find_preset(FORWARD, 11, HOPPER)
    assert not choices.find_preset(FORWARD, 9, GPUS["sm_80"])
