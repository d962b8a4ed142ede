"""Each kernel, under configs that reach each of its branches, equals brute force."""

from types import SimpleNamespace

import pytest
import torch

from ocnn._designs import TABLE_TAPS
from ocnn._designs.plain.config import PlainConfig
from ocnn._operands import RELU, Epilogue, KernelMap, MapSpec, Problem
from ocnn._runtime import gpu_of
from tests.conftest import INTERPRETED
from tests.conv.oracle import dtype_of
from tests.kernels.tables import brute_force, random_table
from tests.tolerances import assert_close

pytest.importorskip("triton")
pytestmark = pytest.mark.triton

from ocnn._backends import GroupedBackend, TritonBackend, tap_groups
from ocnn._designs.plain._triton import implicit_gemm, weight_grad
from ocnn._designs.plain._triton.launchers import launcher_for
from ocnn._designs.plain._triton.weight_grad import pair_plan
from ocnn._kernels import tiles as plan

TILE = plan.TILE.value
DENSE = TritonBackend(depthwise=False)


def launch(job, config):
    return launcher_for(job.problem, config, gpu_of(job.device))(*job.args)


def map_of(table, sources, **flags):
    return KernelMap(table, MapSpec(sources, *table.shape, **flags))


def operands(device, dtype, targets, sources, taps, c_in, c_out):
    kernel_map = map_of(random_table(targets, sources, taps).to(device), sources)
    shapes = (sources, c_in), (taps, c_in, c_out), (targets, c_out)
    return kernel_map, *(torch.randn(shape).to(device, dtype) for shape in shapes)


@pytest.mark.parametrize(
    "c_in, c_out, config",
    [
        (32, 32, PlainConfig(128, 32, 32, stages=5, split_k=0)),
        (40, 96, PlainConfig(128, 16, 96, stages=5, split_k=4)),
        (7, 100, PlainConfig(64, 16, 48, stages=3, split_k=64)),
    ],
    ids=["whole", "tail-split", "ragged-split"],
)
def test_convolution_and_adjoint(c_in, c_out, config, precision, triton_device):
    kernel_map, x, w, grad = operands(triton_device, dtype_of(precision), 141, 77, 8, c_in, c_out)
    bias = torch.randn(c_out, device=triton_device)
    out, grad_x, _ = brute_force(kernel_map.table, x, w, grad)
    got = launch(DENSE.convolve_job(x, w, bias, kernel_map, False), config)
    assert_close(got, out + bias.cpu(), precision)
    got = launch(DENSE.convolve_job(grad, w, None, kernel_map, True), config)
    assert_close(got, grad_x, precision)


@pytest.mark.parametrize(
    "c_in, c_out, config",
    [
        (32, 32, PlainConfig(128, 32, 32, warps=1, stages=3, split_k=0)),
        (96, 96, PlainConfig(64, 128, 96, stages=3, split_k=1)),
        (19, 99, PlainConfig(128, 16, 80, warps=2, stages=3, split_k=2)),
    ],
    ids=["whole", "tail-split", "ragged-split"],
)
def test_weight_gradient(c_in, c_out, config, precision, triton_device):
    kernel_map, x, w, grad = operands(triton_device, dtype_of(precision), 1300, 999, 3, c_in, c_out)
    job = DENSE.weight_grad_job(x, grad, kernel_map)
    got = launch(job, config)
    assert_close(got, brute_force(kernel_map.table, x, w, grad)[2], precision)
    assert torch.equal(got, launch(job, config))


@pytest.mark.parametrize("split_k", [0, 8])
def test_an_epilogue_on_capped_registers(split_k, precision, triton_device):
    """Tiles of 128 x 96 on four warps are the ones for which an NVIDIA card gets `maxnreg`."""
    kernel_map, x, w, residual = operands(triton_device, dtype_of(precision), 300, 250, 8, 96, 96)
    gamma, beta, mean, variance = torch.rand(4, 96, device=triton_device) + 0.5
    job = DENSE.convolve_job(x, w, None, kernel_map, False)
    config = PlainConfig(128, 32, 96, warps=4, stages=3, split_k=split_k)
    launcher = launcher_for(job.problem, config, gpu_of(job.device), torch.float32)
    got = launcher(*job.args, Epilogue(gamma, beta, mean, variance, residual, 1e-5, True, RELU))
    out = brute_force(kernel_map.table, x, w, residual)[0].to(triton_device)
    want = (out - mean) / (variance.double() + 1e-5).sqrt() * gamma + beta + residual
    assert_close(got, want.relu(), precision)
    if gpu_of(job.device).vendor == "nvidia":
        assert launcher.kernels[0].compile(gpu_of(job.device)).metadata.maxnreg == 168


@pytest.mark.parametrize("rows, c_in, c_out", [(5, 7, 20), (1300, 200, 96)])
def test_pointwise_products(rows, c_in, c_out, precision, triton_device, monkeypatch):
    setting = SimpleNamespace(fp32_precision="tf32" if precision == "tf32" else "none")
    monkeypatch.setattr(torch.backends.cuda, "matmul", setting)
    _, x, w, grad = operands(triton_device, dtype_of(precision), rows, rows, 2, c_in, c_out)
    identity, w = KernelMap.identity(rows), w[0]
    assert_close(DENSE.convolve(x, w, None, identity, False), x.double() @ w.double(), precision)
    assert_close(
        DENSE.convolve(grad, w, None, identity, True), grad.double() @ w.double().T, precision
    )
    assert_close(DENSE.weight_grad(x, grad, identity), x.double().T @ grad.double(), precision)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("block_rows", [64, 128])
def test_a_tail_in_a_loop_of_one_step(block_rows, transposed, triton_device):
    """ptxas 12.8 compiles this wrongly if it can tell that the loop has one step."""
    x, w = (torch.randn(shape).to(triton_device, torch.float16) for shape in ((700, 64), (64, 96)))
    job = DENSE.convolve_job(x, w.T if transposed else w, None, KernelMap.identity(700), transposed)
    got = launch(job, PlainConfig(block_rows, 64, 96, stages=3, split_k=0))
    assert_close(got, x.double() @ w.double(), torch.float16)


@pytest.mark.parametrize("rows", [199, 200])
def test_tf32_weights_are_turned_by_the_kernel_or_by_a_copy(rows, triton_device, monkeypatch):
    monkeypatch.setattr(implicit_gemm, "_WORK_TO_TRANSPOSE", 200 * 24 * 40)
    problem = Problem("forward", "tf32", 1, 24, 40)
    launcher = implicit_gemm.ImplicitGemm(problem, PlainConfig(), gpu_of(triton_device))
    x, w = torch.randn(rows, 24, device=triton_device), torch.randn(24, 40, device=triton_device)
    assert_close(
        launcher(x, w, None, KernelMap.identity(rows), False), x.double() @ w.double(), "tf32"
    )


@pytest.mark.parametrize("precision", ["tf32"], indirect=True)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's numpy, about NaN
def test_scaled_half_keeps_every_channel(precision, triton_device):
    kernel_map, x, w, grad = operands(triton_device, torch.float32, 700, 600, 3, 9, 21)
    x *= torch.tensor([1, 1e30, 1e-30, 0, 1e-7, 7e4, 1e-36, 1, 1], device=triton_device)
    grad *= (torch.randn_like(grad) * 2).exp() * torch.logspace(-1, 3, 21, device=triton_device)
    x[kernel_map.table[:, 0].max(), 7:] = torch.tensor([torch.inf, torch.nan], device=triton_device)
    config = PlainConfig(64, 16, 32, stages=3, split_k=1, variant="scaled_half")
    got = launch(DENSE.weight_grad_job(x, grad, kernel_map), config).cpu()
    want = brute_force(kernel_map.table, x, w, grad)[2]
    for channel in range(7):
        assert_close(got[:, channel], want[:, channel], "tf32")
    assert torch.equal(got.isnan(), want.isnan())
    assert got[0, 7].isinf().all() and torch.equal(got[0, 7].double(), want[0, 7])


@pytest.mark.parametrize(
    "rows, taps, groups",
    [
        (1, 27, 1),
        (TILE, 8, 1),
        (300, 15, 1),
        (300, 29, 1),
        (1100, 27, 1),
        (1024, TABLE_TAPS[-1], 1),
        (300, 27, 2),
        (300, 27, 3),
    ],
)
def test_plans_hold_exactly_the_table(rows, taps, groups, triton_device):
    table = random_table(rows, rows, taps, density=0.02)
    kernel_map = map_of(table.to(triton_device), rows)

    rebuilt, seen = torch.full_like(table, -1), torch.zeros(rows)
    widths = [TILE, plan.LANES.value, *[TILE] * -(-taps // groups)]
    for tile in plan.tile_plan(kernel_map.table, kernel_map.spec, groups=groups).cpu():
        targets, (*live, count), *sources = tile.split(widths)
        seen[targets[targets >= 0]] += 1
        halves = torch.zeros(2, dtype=torch.int32)
        for tap, column in zip(live[:count], sources, strict=False):
            assert (column >= 0).any() and (column[targets < 0] == -1).all()
            assert (rebuilt[targets[targets >= 0], tap] == -1).all()
            rebuilt[targets[targets >= 0], tap] = column[targets >= 0]
            halves += (column >= 0).view(2, -1).any(1).int() << tap
        assert taps > plan.MASKS.value or live[plan.MASKS.value :] == halves.tolist()
    assert torch.equal(rebuilt, table) and (seen == groups).all()

    pairs, ends = (t.cpu() for t in kernel_map.plan(pair_plan))
    for column, listed, count in zip(table.t(), pairs, ends[:, -1].tolist(), strict=True):
        targets = (column >= 0).nonzero()[:, 0]
        assert listed[:, :count].tolist() == [column[targets].tolist(), targets.tolist()]
        assert (listed[:, count : count + -count % TILE] == -1).all()


@pytest.mark.parametrize("parents, density", [(1, 0.5), (2100, 0.5), (1024, 1.0), (3000, 0.01)])
def test_a_partition_plan_holds_each_row_once_with_its_parent(parents, density, triton_device):
    present = torch.rand(parents * 8) < density
    present[3] = True
    table = torch.where(present, present.cumsum(0) - 1, -1).int().view(-1, 8)
    kernel_map = map_of(table.to(triton_device), int(present.sum()), partition=True)
    rebuilt, seen = torch.full_like(table, -1), 0
    for tile in kernel_map.plan(plan.partition_plan).cpu():
        rows, (tap, *_, count), parent = tile.split([TILE, plan.LANES.value, TILE])
        assert count == (rows >= 0).any() and torch.equal(rows >= 0, parent >= 0)
        rebuilt[parent[rows >= 0], tap] = rows[rows >= 0]
        seen += (rows >= 0).sum()
    assert torch.equal(rebuilt, table) and seen == kernel_map.spec.sources


@pytest.mark.parametrize("taps", [33, 64, 125])
def test_groups_of_taps_copy_no_table_and_share_their_plans(taps, triton_device, monkeypatch):
    # Row i reads the rows around it, so the table is symmetric.
    reads = torch.arange(70)[:, None] + 2 * torch.arange(taps) - (taps - 1)
    table = reads.where((reads >= 0) & (reads < 70), -1).int().to(triton_device)
    kernel_map = map_of(table, 70, symmetric=True)
    _, x, w, grad = operands(triton_device, torch.float32, 70, 70, taps, 4, 4)
    monkeypatch.setattr(plan, "_inverse_map", None)
    got = GroupedBackend(depthwise=False).convolve(grad, w, None, kernel_map, True)
    assert_close(got, brute_force(table, x, w, grad)[1])
    assert all(group.table._base is table for group in kernel_map.plan(tap_groups))


def test_a_long_weight_gradient_is_summed_over_windows(triton_device, monkeypatch):
    monkeypatch.setattr(weight_grad, "_WINDOW_ROWS", 400)
    kernel_map, x, w, grad = operands(triton_device, torch.float32, 1152, 1152, 9, 8, 8)
    kernel_map.table[:, 8] = torch.arange(1152)  # A full list, which ends where the plan does.
    kernel_map.table[300:, 2] = -1
    got = launch(DENSE.weight_grad_job(x, grad, kernel_map), PlainConfig(64, 16, 16, split_k=1))
    assert_close(got, brute_force(kernel_map.table, x, w, grad)[2])


def test_sorting_leaves_fewer_live_taps(triton_device):
    rows = 8 * TILE
    table = torch.full((rows, 8), -1, dtype=torch.int32)
    table[torch.arange(rows), torch.arange(rows) % 8] = 0
    tiles = map_of(table.to(triton_device), 1).plan(plan.tile_plan)
    assert tiles[:, TILE + plan.LANES.value - 1].tolist() == [1] * 8


def test_rows_of_a_cube_are_sorted_first_by_the_sides_that_they_reach(triton_device):
    """By the taps alone, corners first, the rows of the two slabs would be mixed."""
    rows = 2 * TILE
    table = torch.where(torch.rand(rows, 3, 3, 3) < 0.5, 0, -1).int()
    table[::2, :, :, 0] = table[1::2, :, :, 2] = -1
    table[::2, 1, 1, 2] = table[1::2, 1, 1, 0] = 0
    tiles = plan.tile_plan(table.view(rows, 27).to(triton_device), MapSpec(1, rows, 27))
    assert tiles[:, TILE + plan.LANES.value - 1].tolist() == [18, 18]


def test_each_group_of_taps_is_sorted_by_its_own_masks(triton_device):
    """Each row has one tap in each group, and no one order suits all three."""
    rows = 4 * TILE
    table = torch.full((rows, 27), -1, dtype=torch.int32)
    for first in 0, 9, 18:
        table[torch.arange(rows), first + torch.randperm(rows) % 4] = 0
    tiles = plan.tile_plan(table.to(triton_device), MapSpec(1, rows, 27), groups=3)
    assert tiles[:, TILE + plan.LANES.value - 1].tolist() == [1] * 12


@pytest.mark.parametrize("split_k", [1, 64])
def test_a_sum_over_groups_of_taps(split_k, triton_device, monkeypatch):
    monkeypatch.setattr(plan, "_MIN_ROWS_TO_SORT", 0)
    monkeypatch.setattr(plan, "_WORK_TO_REPAY_SORT", 0)
    monkeypatch.setattr(implicit_gemm, "_grouped_rows", lambda problem: range(200))
    kernel_map, x, w, grad = operands(triton_device, torch.float16, 140, 150, 27, 16, 16)
    bias = torch.randn(16, device=triton_device)
    out, grad_x, _ = brute_force(kernel_map.table, x, w, grad)
    gpu = gpu_of(triton_device)._replace(multiprocessors=7)
    for job, want in [
        (DENSE.convolve_job(x, w, bias, kernel_map, False), out + bias.cpu()),
        (DENSE.convolve_job(grad, w, None, kernel_map, True), grad_x),
    ]:
        launcher = implicit_gemm.ImplicitGemm(job.problem, PlainConfig(TILE, split_k=split_k), gpu)
        assert job.rows in launcher._grouped_rows
        assert_close(launcher(*job.args), want, torch.float16)


def test_long_tables_are_sorted_in_windows(triton_device, monkeypatch):
    monkeypatch.setattr(plan, "_WINDOW_BITS", 8)
    table = random_table(1024, 1024, 31).to(triton_device)
    order = map_of(table, 1024).plan(plan.tile_plan)[:, :TILE].reshape(4, 256).cpu()
    assert torch.equal(order.sort().values, torch.arange(1024).view(4, 256).flip(0))


@pytest.mark.gpu
@pytest.mark.skipif(INTERPRETED, reason="needs a GPU")
@pytest.mark.parametrize("rows, taps, channels", [(17_000_000, 3, 128), (80_000_000, 27, 16)])
def test_offsets_beyond_int32(rows, taps, channels):
    """First the features, then the table and its plans, have more than 2^31 elements."""
    if torch.cuda.mem_get_info()[0] < 55 << 30:
        pytest.skip("needs 55 GB of free GPU memory")
    # Row i reads row i + k - taps // 2. Only the last rows are non-zero in the gradient.
    shifts = torch.arange(taps, dtype=torch.int32, device="cuda") - taps // 2
    table = torch.arange(rows, dtype=torch.int32, device="cuda")[:, None] + shifts
    table[:taps].clamp_(min=-1)
    table[-taps:].masked_fill_(table[-taps:] >= rows, -1)
    x, grad = (torch.randn(rows, channels, dtype=torch.half, device="cuda") for _ in range(2))
    w = torch.randn(taps, channels, channels, dtype=torch.half, device="cuda")
    grad[:-900] = 0
    kernel_map = map_of(table, rows, symmetric=True)
    tail = (table[-1000:] - (rows - 1000)).clamp(min=-1)
    out, grad_x, grad_w = brute_force(tail, x[-1000:], w, grad[-1000:])
    assert_close(DENSE.convolve(x, w, None, kernel_map, False)[-900:], out[-900:])
    assert_close(DENSE.convolve(grad, w, None, kernel_map, True)[-1000:], grad_x)
    assert_close(DENSE.weight_grad(x, grad, kernel_map), grad_w, torch.float16)
    del kernel_map, table, x, grad
    torch.cuda.empty_cache()


@pytest.mark.parametrize("c_in, splits", [(48, 1), (64, 2)])
def test_a_long_loop_is_halved_just_past_the_wanted_programs(c_in, splits, triton_device):
    kernel_map, x, w, grad = operands(triton_device, torch.float16, 6 * TILE, 99, 27, c_in, 16)
    job = DENSE.convolve_job(x, w, None, kernel_map, False)
    gpu = gpu_of(triton_device)._replace(multiprocessors=11)
    launcher = launcher_for(job.problem, PlainConfig(TILE, 16, 16, split_k=1), gpu)
    assert [launcher._splits(programs) for programs in (5, 6, 7)] == [2, splits, 1]
    assert_close(launcher(*job.args), brute_force(kernel_map.table, x, w, grad)[0], torch.float16)
