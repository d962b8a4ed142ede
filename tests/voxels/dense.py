"""PyTorch's dense operators on one to four axes. It has none for four, so that is a sum of 3-D."""

import torch
import torch.nn.functional as F


def conv(grid, weight, stride, padding, dilation):
    """`weight` is (out, in, *size)."""
    if grid.dim() < 6:
        return getattr(F, f"conv{grid.dim() - 2}d")(grid, weight, None, stride, padding, dilation)
    grid = F.pad(grid, (0,) * 6 + (padding[0],) * 2)
    planes = grid.unfold(2, (weight.shape[2] - 1) * dilation[0] + 1, stride[0])[..., :: dilation[0]]
    # The first axis joins the batch, and its taps join the channels.
    stacked = planes.permute(0, 2, 1, 6, 3, 4, 5).flatten(2, 3).flatten(0, 1)
    out = F.conv3d(stacked, weight.flatten(1, 2), None, stride[1:], padding[1:], dilation[1:])
    return out.unflatten(0, (len(grid), -1)).transpose(1, 2)


def conv_transpose(grid, weight, stride, dilation):
    """`weight` is (in, out, *size). Without padding, so cell 0 of the result is tap 0 of cell 0."""
    if grid.dim() < 6:
        transpose = getattr(F, f"conv_transpose{grid.dim() - 2}d")
        return transpose(grid, weight, None, stride, 0, 0, 1, dilation)
    stacked, starts = grid.transpose(1, 2).flatten(0, 1), torch.arange(grid.shape[2]) * stride[0]
    total = None
    for tap, plane in enumerate(weight.unbind(2)):
        out = conv_transpose(stacked, plane, stride[1:], dilation[1:])
        out = out.unflatten(0, (len(grid), -1)).transpose(1, 2)
        if total is None:
            length = int(starts[-1]) + (weight.shape[2] - 1) * dilation[0] + 1
            total = out.new_zeros(*out.shape[:2], length, *out.shape[3:])
        total = total.index_add(2, starts + tap * dilation[0], out)
    return total


def windows(grid, size, stride, padding, dilation):
    """(batch, channels, *cells, taps)."""
    grid = F.pad(grid, [side for side in reversed(padding) for _ in range(2)])
    for axis, (taps, step, gap) in enumerate(zip(size, stride, dilation, strict=True), 2):
        grid = grid.unfold(axis, (taps - 1) * gap + 1, step)[..., ::gap]
    return grid.flatten(-len(size))


def pooled(kind, grid, mask, *geometry):
    """The "Max", "Avg" or "Sum" over the active cells of each window, and how many those are."""
    grid, mask = windows(grid, *geometry), windows(mask, *geometry)
    if kind == "Max":
        return grid.where(mask > 0, torch.finfo(grid.dtype).min).amax(-1), mask.sum(-1)
    return grid.sum(-1) / (mask.sum(-1).clamp(min=1) if kind == "Avg" else 1), mask.sum(-1)


def cropped(grid, start, shape):
    """The cells from `start` on, with zeros where the grid has none."""
    sides = zip(start, shape, grid.shape[2:], strict=True)
    pairs = [(-first, first + length - size) for first, length, size in sides]
    grid = F.pad(grid, [max(0, side) for pair in reversed(pairs) for side in pair])
    return F.pad(grid, [min(0, side) for pair in reversed(pairs) for side in pair])
