"""The ring design: its schedule anywhere, its compilation without a GPU, its values on Hopper."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ocnn._designs import PLAIN, accepting, design_named
from ocnn._designs.ring.config import RingConfig
from ocnn._operands import RELU, Epilogue, KernelMap, MapSpec, NormTape, Problem
from ocnn._runtime import gpu_of
from ocnn._tuner.candidates import default_config, list_candidates
from tests.conftest import INTERPRETED
from tests.conv.oracle import dtype_of
from tests.kernels.tables import brute_force, random_table
from tests.kernels.test_candidates import GPUS, HOPPER
from tests.tolerances import assert_close

pytest.importorskip("triton")

from ocnn._backends import TritonBackend
from ocnn._designs.ring._triton import schedule
from ocnn._kernels import LANES, MASKS, TILE, tile_plan

RING, DENSE = design_named("ring"), TritonBackend(depthwise=False)
TILE, LANES = TILE.value, LANES.value
PRECISIONS = [torch.float16, torch.bfloat16, "tf32"]
ON_HOPPER = (
    torch.cuda.is_available()
    and not INTERPRETED
    and gpu_of(torch.device("cuda", 0)).architecture == "sm_90"
)


def on_hopper(test):
    return pytest.mark.gpu(pytest.mark.skipif(not ON_HOPPER, reason="needs an H100 or H200")(test))


def patterned_table(targets, sources, taps):
    """Like a surface, it has few kinds of rows, so halves of a tile differ. Some have no tap."""
    kinds = torch.rand(9, taps) < torch.linspace(0, 1, 9)[:, None]
    table = random_table(targets, sources, taps, density=0.95)
    return table.masked_fill(~kinds[torch.randint(9, (targets,))], -1)


def test_it_is_the_default_only_for_wide_layers_on_large_levels_of_hopper():
    def design(problem, rows=100_000, gpu=HOPPER):
        return default_config(problem, gpu, accepting(problem, rows, gpu)).design

    wide = Problem("forward", "float16", 27, 96, 96)
    assert design(wide) == design(wide._replace(op="adjoint", precision="tf32")) == "ring"
    changes = {"op": "weight_grad", "precision": "float32", "taps": 8, "c_in": 99, "c_out": 8}
    assert {design(wide._replace(**{name: value})) for name, value in changes.items()} == {"plain"}
    assert design(wide, rows=5000) == design(wide._replace(taps=MASKS.value + 1)) == "plain"
    assert [name for name, gpu in GPUS.items() if design(wide, gpu=gpu) == "ring"] == ["sm_90"]


@given(
    precision=st.sampled_from(["float16", "tf32"]),
    eighths=st.tuples(st.integers(16, 256), st.integers(16, 256)),
)
def test_every_wide_layer_has_a_config_that_fits(precision, eighths):
    problem = Problem("forward", precision, 27, *(8 * count for count in eighths))
    config = default_config(problem, HOPPER, (PLAIN, RING))
    assert config.design == "ring" and config in list_candidates(problem, HOPPER, "full", (RING,))
    assert -problem.c_out % config.block_out < 0.25 * problem.c_out


# Between them: rows in registers and in shared memory, a tail, padded channels, and each dtype.
@pytest.mark.parametrize(
    "precision, c_in, c_out", [("float16", 96, 96), ("bfloat16", 120, 376), ("tf32", 64, 64)]
)
@pytest.mark.skipif(INTERPRETED, reason="the interpreter has no Gluon")
def test_it_compiles_within_shared_memory(precision, c_in, c_out):
    problem = Problem("forward", precision, 27, c_in, c_out)
    config = RING.fit(RingConfig(), problem, HOPPER)
    launcher = RING.launcher(problem, config, HOPPER, torch.float32 if c_in == 96 else None)
    for kernel in launcher.kernels:
        assert kernel.compile(HOPPER).metadata.shared <= HOPPER.shared_memory


@pytest.mark.triton
@pytest.mark.parametrize(
    "rows, block_rows, programs", [(1, 256, 3), (650, 128, 2), (650, 256, 2), (1200, 128, 1)]
)
def test_a_schedule_holds_each_pair_of_the_table_once(
    rows, block_rows, programs, triton_device, monkeypatch
):
    """Following it as the kernel's loader and its multipliers do gives the table back."""
    if INTERPRETED:  # It sorts slowly. Short runs and blocks of turns also give it several of each.
        for name, size in ("_RUN", 4), ("_MAX_PROGRAMS", 4), ("_TURNS_AT_ONCE", 2):
            monkeypatch.setattr(schedule, name, type(schedule._RUN)(size))
    table, half = patterned_table(rows, 999, 9), block_rows // 2
    tiles = tile_plan(table.to(triton_device), MapSpec(999, rows, 9))
    jobs, counts, codes, starts = (
        t.cpu() for t in schedule.schedule(tiles, 9, block_rows, programs)
    )
    flat = tiles.cpu().flatten()
    halves = tiles[:, :TILE].cpu().reshape(-1, half)
    assert sorted(jobs[..., 0][jobs[..., 0] >= 0].tolist()) == list(range(-(-rows // block_rows)))

    def follow(program, step, job, tap, has):
        assert codes[program, step] == tap + (has[0] + 2 * has[1]) * schedule.HAS_TAP.value
        for which in itertools.compress(range(2), has):
            start, targets = starts[program, step, which] * LANES, halves[2 * job + which]
            yield targets[targets >= 0], flat[start : start + half][targets >= 0]

    rebuilt = torch.full_like(table, -1)
    for program in range(programs):
        step = 0
        for job, *masks in (job for job in jobs[:, program].tolist() if job[0] >= 0):
            for tap in (tap for tap in range(9) if (masks[0] | masks[1]) >> tap & 1):
                has = [mask >> tap & 1 for mask in masks]
                for targets, sources in follow(program, step, job, tap, has):
                    assert (sources >= 0).any() and (rebuilt[targets, tap] == -1).all()
                    rebuilt[targets, tap] = sources
                step += 1
            has = [1, int(2 * job + 1 < len(halves))]
            assert all(torch.equal(*both) for both in follow(program, step, job, LANES - 1, has))
            step += 1
        assert counts[program] == step
        read = starts[program, : step + 3 * schedule.CHUNK.value] * LANES
        assert len(read) == step + 12 and read.min() >= 0 and read.max() + half <= len(flat)
    assert torch.equal(rebuilt, table)


@pytest.mark.triton
def test_programs_get_about_equal_shares(triton_device):
    programs = HOPPER.multiprocessors
    taps = torch.randint(1, 28, (5 * programs,), dtype=torch.int32)
    tiles = torch.zeros(len(taps), TILE + LANES, dtype=torch.int32)
    tiles[:, -3:-1] = ((1 << taps) - 1)[:, None]
    steps = schedule.schedule(tiles.to(triton_device), 27, TILE, programs).counts
    assert steps.sum() == (taps + 1).sum() and steps.max() <= 1.06 * steps.sum() / programs


def launcher_of(job, norm_dtype=None, programs=None, **limits):
    gpu = gpu_of(job.device)
    gpu = gpu._replace(multiprocessors=programs or gpu.multiprocessors)
    return RING.launcher(
        job.problem, RING.fit(RingConfig(**limits), job.problem, gpu), gpu, norm_dtype
    )


def operands(precision, targets, sources, c_in, c_out, taps=27):
    table = patterned_table(targets, sources, taps).cuda()
    shapes = (sources, c_in), (taps, c_in, c_out), (targets, c_out)
    tensors = (torch.randn(shape).to("cuda", dtype_of(precision)) for shape in shapes)
    return KernelMap(table, MapSpec(sources, targets, taps)), *tensors


def check_both_directions(precision, targets, sources, c_in, c_out, taps=27, **settings):
    kernel_map, x, w, grad = operands(precision, targets, sources, c_in, c_out, taps)
    bias = torch.randn(c_out, device="cuda")
    out, grad_x, _ = brute_force(kernel_map.table, x, w, grad)
    for job, want in [
        (DENSE.convolve_job(x, w, bias, kernel_map, False), out + bias.cpu()),
        (DENSE.convolve_job(grad, w, None, kernel_map, True), grad_x),
    ]:
        launcher = launcher_of(job, **settings)
        torch.full_like(want, torch.nan, dtype=x.dtype, device="cuda")  # The output's memory.
        got = launcher(*job.args)
        assert_close(got, want, precision)
        assert torch.equal(got, launcher(*job.args))


@on_hopper
@pytest.mark.parametrize("precision", PRECISIONS, indirect=True, ids=str)
@pytest.mark.parametrize("c_in, c_out", [(96, 96), (128, 64), (160, 256), (104, 376)])
def test_convolution_and_adjoint(c_in, c_out, precision):
    """With five programs, each does several jobs, and its ring goes round many times."""
    check_both_directions(precision, 2900, 2500, c_in, c_out, programs=5)


@on_hopper
@pytest.mark.parametrize(
    "limits",
    [{"block_rows": 128, "stages": 3}, {"block_in": 32, "block_out": 32}],
    ids=str,
)
def test_other_configs(limits):
    check_both_directions(torch.float16, 2900, 2500, 96, 96, programs=5, **limits)


@on_hopper
@pytest.mark.parametrize("channels", [96, 128])
@pytest.mark.parametrize("rows", [1, 63, 65, 128, 129, 257])
def test_one_row_and_ragged_tiles(rows, channels):
    check_both_directions(torch.float16, rows, rows + 1, channels, channels)


@on_hopper
@settings(max_examples=10)
@given(st.integers(1, 1500), st.integers(1, 1500), st.integers(9, 29), st.integers(1, 9))
def test_any_table(targets, sources, taps, programs):
    torch.manual_seed(targets)
    check_both_directions(torch.float16, targets, sources, 96, 96, taps, programs=programs)


@on_hopper
@pytest.mark.parametrize("targets, sources", [(0, 0), (0, 20_000), (20_000, 0), (20_000, 7)])
def test_no_rows_and_no_neighbours(targets, sources):
    table = torch.full((targets, 27), -1, dtype=torch.int32, device="cuda")
    kernel_map = KernelMap(table, MapSpec(sources, targets, 27))
    x, w, bias = (torch.randn(s).cuda().half() for s in ((sources, 128), (27, 128, 128), 128))
    y = DENSE.convolve(x, w, bias, kernel_map, False)
    assert torch.equal(y, bias.expand(targets, -1))
    assert torch.equal(DENSE.convolve(y, w, None, kernel_map, True), torch.zeros_like(x))


@on_hopper
@pytest.mark.parametrize("precision", PRECISIONS, indirect=True, ids=str)
@pytest.mark.parametrize("c_in, c_out", [(96, 96), (104, 376)])
def test_the_epilogue_and_the_sums_for_norms(c_in, c_out, precision):
    kernel_map, x, w, other = operands(precision, 1500, 1400, c_in, c_out)
    out = brute_force(kernel_map.table, x, w, other)[0].cuda()
    bias, gamma, beta, mean, variance = torch.rand(5, c_out, device="cuda") + 0.5
    job = DENSE.convolve_job(x, w, bias, kernel_map, False)
    epilogue = Epilogue(gamma, beta, mean, variance, other, 1e-5, True, RELU)
    want = (out + bias - mean) / (variance.double() + 1e-5).sqrt() * gamma + beta + other
    assert_close(launcher_of(job, torch.float32)(*job.args, epilogue), want.relu(), precision)

    launcher, args = launcher_of(job, programs=3), (x, w, kernel_map, False)
    count = torch.tensor(1234, dtype=torch.int32, device="cuda")
    y, sums = launcher.output_with_sums(*args, count)
    true = y[:1234].double()
    assert_close(true, out[:1234], precision)
    assert_close(sums.sum(0)[0], true.sum(0))
    assert_close(sums.sum(0)[1], true.square().sum(0))

    assert_close(launcher.gradient_with_sums(*args, other.clone(), None)[0], out + other, precision)
    norm_y, norm_out = torch.randn_like(other), torch.randn_like(other).relu()
    for term in None, other:
        grad, sums = launcher.gradient_with_sums(
            *args, term if term is None else term.clone(), NormTape(norm_y, count, x, norm_out)
        )
        want = (out if term is None else out + term) * (norm_out > 0)
        want[1234:] = 0
        assert_close(grad, want, precision)
        assert_close(sums.sum(0)[0], grad.double().sum(0))
        assert_close(sums.sum(0)[1], (grad.double() * norm_y).sum(0))


@on_hopper
def test_tritons_own_launcher_gives_the_same_bits(monkeypatch):
    kernel_map, x, w, _ = operands(torch.float16, 1500, 1400, 96, 96)
    job = DENSE.convolve_job(x, w, None, kernel_map, False)
    launcher = launcher_of(job)
    want, loaded = launcher(*job.args), launcher.kernels[0]._loaded
    direct, *rest = loaded[0]
    monkeypatch.setitem(loaded, 0, (None, *rest))
    assert direct is not None and torch.equal(launcher(*job.args), want)


@on_hopper
def test_a_nan_reaches_just_the_rows_that_read_it():
    kernel_map, x, w, other = operands(torch.float16, 1500, 1400, 96, 96)
    x[0], x[700, 5] = torch.nan, torch.nan
    job, ones = DENSE.convolve_job(x, w, None, kernel_map, False), torch.ones(96, device="cuda")
    got = launcher_of(job, torch.float32)(
        *job.args, Epilogue(*[ones] * 4, other, 1e-5, False, RELU)
    )
    reads = ((kernel_map.table == 0) | (kernel_map.table == 700)).any(1, keepdim=True)
    assert reads.any() and torch.equal(got.isnan(), reads.expand(-1, 96))


@on_hopper
@pytest.mark.parametrize("rows, channels", [(23_000_000, 96), (80_000_000, 32)])
def test_offsets_beyond_int32(rows, channels):
    """The features have more than 2^31 elements, and then also the table and its plan."""
    if torch.cuda.mem_get_info()[0] < 55 << 30:
        pytest.skip("needs 55 GB of free GPU memory")
    shifts = torch.arange(27, dtype=torch.int32, device="cuda") - 13
    table = torch.arange(rows, dtype=torch.int32, device="cuda")[:, None] + shifts
    table[:27].clamp_(min=-1)
    table[-27:].masked_fill_(table[-27:] >= rows, -1)
    kernel_map = KernelMap(table, MapSpec(rows, rows, 27, symmetric=True))
    x = torch.randn(rows, channels, dtype=torch.half, device="cuda")
    w = torch.randn(27, channels, channels, dtype=torch.half, device="cuda")
    launcher = launcher_of(DENSE.convolve_job(x, w, None, kernel_map, False))
    ends = [(slice(1000), 0), (slice(-1000, None), rows - 1000)]
    for transposed, (end, first) in itertools.product((False, True), ends):
        near = (table[end] - first).masked_fill_(table[end] >= first + 1000, -1).clamp(min=-1)
        want = brute_force(near, x[end], w, x[end])[transposed] + x[end].cpu()
        got = launcher.gradient_with_sums(x, w, kernel_map, transposed, x.clone(), None)[0][
            end
        ].clone()
        inner = slice(100, None) if first else slice(900)
        assert_close(got[inner], want[inner])
    del kernel_map, table, x
    torch.cuda.empty_cache()
