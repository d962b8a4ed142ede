"""Averages the points' coordinates, normals and features per leaf, and assembles network input."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ocnn._runtime import Kernel, ceil_div, specialize, unaligned
from ocnn.octree._cells import Grid, Grouping
from ocnn.octree._triton.keys import GRID_TYPES, clamp, to_position

BLOCK_ROWS = tl.constexpr(64)
BLOCK_CHANNELS = tl.constexpr(4)

_KINDS = {"points": 0, "normals": 1, "features": 2}
POINTS, NORMALS = tl.constexpr(_KINDS["points"]), tl.constexpr(_KINDS["normals"])


@triton.jit
def _just_below(value: tl.tensor) -> tl.tensor:
    """The largest float below a positive `value`."""
    bits: tl.constexpr = tl.int64 if value.dtype == tl.float64 else tl.int32
    return (value.to(bits, bitcast=True) - 1).to(value.dtype, bitcast=True)


@triton.jit
def _mean_kernel(
    values_ptr: tl.tensor,
    order_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    means_ptr: tl.tensor,
    x0: tl.tensor,
    y0: tl.tensor,
    z0: tl.tensor,
    cell_size: tl.tensor,
    leaves: tl.tensor,
    channels: tl.tensor,
    depth: tl.tensor,
    kind: tl.tensor,
) -> None:
    """Adds each leaf's points one by one in float64, so the result repeats bit for bit."""
    channel_blocks = tl.cdiv(channels, BLOCK_CHANNELS)
    leaf = (tl.program_id(0) // channel_blocks).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    channel = tl.program_id(0) % channel_blocks * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    leaf, channel = leaf[:, None], channel[None, :]
    first = tl.load(offsets_ptr + leaf, mask=leaf < leaves, other=0)
    size = (tl.load(offsets_ptr + leaf + 1, mask=leaf < leaves, other=0) - first).to(tl.int32)
    side = (1 << depth).to(tl.float64)

    total = tl.zeros((BLOCK_ROWS, BLOCK_CHANNELS), tl.float64)
    highest = total
    remaining = tl.max(size)
    step = tl.zeros_like(remaining)
    while step < remaining:
        point = tl.load(order_ptr + first + step, mask=step < size, other=0)
        present = (step < size) & (channel < channels)
        value = tl.load(values_ptr + point * channels + channel, mask=present).to(tl.float64)
        if kind == POINTS:
            value = clamp(to_position(value, channel, x0, y0, z0, cell_size), side)
        value = tl.where(present, value, 0.0)
        total += value
        highest = tl.maximum(highest, value)
        step += 1

    divisor = tl.maximum(size, 1).to(tl.float64)
    if kind == NORMALS:
        divisor = tl.maximum(tl.sqrt(tl.sum(total * total, 1))[:, None], 1e-12)
    mean = (total / divisor).to(means_ptr.dtype.element_ty)
    # A mean that lies on its cell's upper face, or was rounded onto it, is moved just inside.
    if kind == POINTS:
        upper_face = tl.floor(tl.minimum(highest, side - 1)) + 1
        mean = tl.minimum(mean, _just_below(upper_face.to(mean.dtype)))
    pointers = means_ptr + leaf * channels + channel
    tl.store(pointers, mean, mask=(leaf < leaves) & (channel < channels))


@triton.jit
def _input_kernel(
    out_ptr: tl.tensor,
    children_ptr: tl.tensor,
    points_ptr: tl.tensor,
    normals_ptr: tl.tensor,
    features_ptr: tl.tensor,
    cell_size: tl.tensor,
    rows: tl.tensor,
    nempty: tl.tensor,
    n_start: tl.tensor,
    d_start: tl.tensor,
    l_start: tl.tensor,
    p_start: tl.tensor,
    f_start: tl.tensor,
    width: tl.tensor,
) -> None:
    """Writes the features N, D, L, P and F side by side.

    Each takes the columns from its own start to the next one's, so an unwanted one has none.
    """
    row = (tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS))[:, None]
    column = tl.arange(0, BLOCK_CHANNELS)[None, :]
    valid, leaf = row < rows, row
    if nempty == 0:
        leaf = tl.load(children_ptr + row, mask=valid, other=-1).to(tl.int64)
    filled = valid & (leaf >= 0)
    has_xyz = filled & (column < 3)
    normal = tl.load(normals_ptr + leaf * 3 + column, mask=has_xyz & (l_start > n_start), other=0)
    point = tl.load(points_ptr + leaf * 3 + column, mask=has_xyz & (f_start > d_start), other=0)
    whole = tl.where(point < 0, tl.ceil(point), tl.floor(point))
    offset = tl.where(has_xyz, point - whole - 0.5, 0.0)
    position = tl.where(has_xyz, point * cell_size - 1, 0.0)
    distance = tl.sum(offset * normal, 1)[:, None]

    row_ptr = out_ptr + row * width + column
    tl.store(row_ptr + n_start, normal, mask=valid & (n_start + column < d_start))
    tl.store(row_ptr + d_start, distance, mask=valid & (d_start + column < l_start))
    tl.store(row_ptr + l_start, offset, mask=valid & (l_start + column < p_start))
    tl.store(row_ptr + p_start, position, mask=valid & (p_start + column < f_start))
    feature_ptr = features_ptr + leaf * (width - f_start) + column
    start = f_start
    while start < width:
        inside = start + column < width
        feature = tl.load(feature_ptr + (start - f_start), mask=filled & inside, other=0)
        tl.store(row_ptr + start, feature, mask=valid & inside)
        start += BLOCK_CHANNELS


def mean_kernel(dtype: torch.dtype) -> Kernel:
    types = (unaligned(dtype), torch.int64, torch.int64, dtype, *GRID_TYPES)
    return specialize(_mean_kernel, types)


def input_kernel() -> Kernel:
    signal = unaligned(torch.float32)
    types = (torch.float32, unaligned(torch.int32), signal, signal, signal, "fp32")
    return specialize(_input_kernel, types)


def leaf_means(name: str, values: Tensor, grouping: Grouping, grid: Grid, depth: int) -> Tensor:
    """The signal `name` of each leaf, from the float32 or float64 `values` of its points."""
    leaves, channels = grouping.offsets.shape[0] - 1, values.shape[1]
    means = values.new_empty(leaves, channels)
    mean_kernel(values.dtype)(
        ceil_div(leaves, BLOCK_ROWS.value) * ceil_div(channels, BLOCK_CHANNELS.value),
        *(values.contiguous(), grouping.order, grouping.offsets, means, *grid),
        *(leaves, channels, depth, _KINDS[name]),
    )
    return means


def assemble_input(
    letters: set[str], signals: dict[str, Tensor], children: Tensor, depth: int, nempty: bool
) -> Tensor:
    """`Octree.get_input_feature` from the float32 signals that the letters need."""
    some_signal = next(iter(signals.values()))
    widths = {"N": 3, "D": 1, "L": 3, "P": 3, "F": signals.get("features", some_signal).shape[1]}
    starts = [0]
    for letter, width in widths.items():
        starts.append(starts[-1] + width * (letter in letters))
    rows = (some_signal if nempty else children).shape[0]
    out = some_signal.new_empty(rows, starts[-1])
    input_kernel()(
        ceil_div(rows, BLOCK_ROWS.value),
        *(out, children, *(signals.get(name, out).contiguous() for name in _KINDS)),
        *(2.0 ** (1 - depth), rows, int(nempty), *starts),
    )
    return out
