"""Voxel sets, what they reach and their tables, against brute force on both routes."""

import itertools

import pytest
import torch
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from ocnn._geometry import Geometry
from ocnn._runtime import Gpu
from ocnn._voxels import VoxelSet, kernel_map, reached, voxelize
from tests.conftest import INTERPRETED

with_fixtures = settings(
    suppress_health_check=[HealthCheck.function_scoped_fixture],
    max_examples=10 if INTERPRETED else 40,
)


@pytest.fixture(params=["pytorch", pytest.param("triton", marks=pytest.mark.triton)])
def on(request, triton_device):
    return triton_device if request.param == "triton" else torch.device("cpu")


@st.composite
def geometries(draw):
    axes = draw(st.integers(1, 4))
    bounds = (1, 4 if axes < 4 else 3), (1, 3), (0, 2), (1, 2)
    return Geometry(*(draw(st.tuples(*[st.integers(*bound)] * axes)) for bound in bounds))


def random_set(axes, rows, far, device):
    """Cells of three samples around zero. With `far`, some are so far that the keys need int64."""
    cells = torch.randint(-3, 3, (rows, 1 + axes))
    cells[:, 0] %= 3
    if far:
        cells[::2, 1:] += {1: 2**29, 2: 2**20}.get(axes, 2**11)
        cells[0, 0] = 5
    return voxelize(cells.to(device), (1,) * axes)[0]


def offsets_of(geometry):
    steps = [[t * gap - pad for t in range(size)] for size, _, pad, gap in geometry.axes]
    return list(itertools.product(*steps))


def read_by(cell, geometry):
    sample, *cell = cell
    start = [c * step for c, step in zip(cell, geometry.stride, strict=True)]
    return [(sample, *map(int.__add__, start, offset)) for offset in offsets_of(geometry)]


def check_table(sources, targets, geometry):
    row_of = {tuple(cell): row for row, cell in enumerate(sources.cells.tolist())}
    reads = (read_by(cell, geometry) for cell in targets.cells.tolist())
    want = [[row_of.get(cell, -1) for cell in cells] for cells in reads]
    assert kernel_map(sources, targets, geometry).table.tolist() == want


@with_fixtures
@given(geometry=geometries(), far=st.booleans(), seed=st.integers(0, 99))
@example(geometry=Geometry.centred((3,) * 6), far=False, seed=0)
@example(geometry=Geometry((3,), (2**20,), (2**31 - 1,), (2**31 - 1,)), far=True, seed=0)
def test_the_map_between_any_two_sets(geometry, far, seed, on):
    torch.manual_seed(seed)
    axes = len(geometry.size)
    sources, targets = random_set(axes, 60, far, on), random_set(axes, 8, far and seed % 2, on)
    assert sources.box.key_dtype == (torch.int64 if far else torch.int32)
    check_table(sources, targets, geometry)
    check_table(targets, targets, geometry)


@with_fixtures
@given(geometry=geometries(), far=st.booleans(), transposed=st.booleans(), seed=st.integers(0, 99))
def test_the_cells_that_a_set_reaches(geometry, far, transposed, seed, on):
    torch.manual_seed(seed)
    inputs = random_set(len(geometry.size), 4, far, on)
    want = set()
    for sample, *cell in inputs.cells.tolist():
        if transposed:
            want.update(read_by((sample, *cell), geometry))
            continue
        for offset in offsets_of(geometry):
            parts = [
                divmod(c - o, s) for c, o, s in zip(cell, offset, geometry.stride, strict=True)
            ]
            if not any(rest for _, rest in parts):
                want.add((sample, *(whole for whole, _ in parts)))
    outputs = reached(inputs, geometry, transposed, inputs.stride)
    assert list(map(tuple, outputs.cells.tolist())) == sorted(want)
    check_table(*((outputs, inputs) if transposed else (inputs, outputs)), geometry)


@pytest.mark.parametrize("rows", [0, 1])
def test_no_rows_and_one_row(rows, on):
    few, many = random_set(3, rows, False, on), random_set(3, 30, False, on)
    geometry = Geometry.centred((3, 3, 3))
    for sources, targets in (few, many), (many, few), (few, few):
        check_table(sources, targets, geometry)
    assert len(reached(few, geometry, True, few.stride)) == 27 * rows
    assert len(VoxelSet.union([few, few])) == rows


@pytest.mark.gpu
@pytest.mark.parametrize("geometry", [Geometry.centred((5, 3, 5)), Geometry.of_blocks((2, 2, 2))])
def test_a_large_table_equals_the_cpus(geometry):
    cells = torch.cat([torch.randint(3, (200_000, 1)), torch.randint(-30, 30, (200_000, 3))], 1)
    tables = []
    for device in "cpu", "cuda":
        voxels, _ = voxelize(cells.to(device), (1, 1, 1))
        coarse = reached(voxels, geometry, False, voxels.stride)
        tables.append([kernel_map(voxels, to, geometry).table.cpu() for to in (voxels, coarse)])
    assert all(map(torch.equal, *tables))


@given(st.lists(st.tuples(st.integers(0, 1), st.integers(-2, 2), st.integers(-1, 1)), min_size=1))
def test_voxels_come_in_the_order_of_their_first_rows(rows):
    voxels, repeats = voxelize(torch.tensor(rows), (1, 1))
    distinct = list(dict.fromkeys(rows))
    assert list(map(tuple, voxels.cells.tolist())) == distinct
    assert (repeats is None) == (distinct == rows)
    if repeats:
        assert repeats.first_rows.tolist() == list(map(rows.index, distinct))
        assert repeats.voxel_of_row.tolist() == list(map(distinct.index, rows))
    check_table(voxels, voxels, Geometry.centred((3, 3)))


@pytest.mark.gpu
@pytest.mark.parametrize("built", ["set", "table"])
def test_a_second_stream_waits_for_what_the_first_builds(built):
    geometry, first, second = Geometry.centred((3, 3, 3)), torch.cuda.Stream(), torch.cuda.Stream()
    model = random_set(3, 500, False, "cuda")
    _, keys, _ = model.tensors()
    twin = VoxelSet.of_keys(keys, model.box, model.stride)
    want = kernel_map(twin, twin, geometry).table
    torch.cuda.synchronize()
    with torch.cuda.stream(first):
        torch.cuda._sleep(200_000_000)
        voxels = VoxelSet.of_keys(keys.clone(), model.box, model.stride)
        if built == "table":
            kernel_map(voxels, voxels, geometry)
    with torch.cuda.stream(second):
        got = kernel_map(voxels, voxels, geometry).table.clone()
    torch.cuda.synchronize()
    assert got.equal(want)


@pytest.mark.parametrize(
    "vendor, architecture, warp, axes, keys",
    [("nvidia", "sm_90", 32, 3, torch.int32), ("amd", "gfx942", 64, 1, torch.int64)],
)
def test_the_kernels_compile(vendor, architecture, warp, axes, keys):
    pytest.importorskip("triton")
    from ocnn._voxels._triton import cells_kernel, reach_kernel, table_kernel

    gpu = Gpu("any", vendor, architecture, 64 * 1024, 100, warp)
    for kernel in table_kernel, reach_kernel, cells_kernel:
        assert kernel(axes, keys).compile(gpu).metadata.shared <= gpu.shared_memory
