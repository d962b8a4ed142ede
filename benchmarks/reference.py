"""A float64 convolution that finds neighbours from coordinates alone, to check ours against."""

from itertools import product

import torch
from torch import Tensor

Pairs = list[tuple[Tensor, Tensor]]
"""For each tap, the input rows and the output rows that it joins."""

_CHUNK = 1 << 18  # pairs gathered at once


def find_pairs(sources: Tensor, targets: Tensor, stride: int, reach: int = 1) -> Pairs:
    """The pairs of a kernel that has `reach` taps each way at stride 1, or of 2x2x2 at stride 2.

    `sources` and `targets` are int64 (rows, 4): x, y, z and the sample.
    """
    keys, order = _keys(sources).sort()
    scale = targets.new_tensor([stride, stride, stride, 1])
    pairs = []
    for offset in product(range(-reach, reach + 1) if stride == 1 else (0, 1), repeat=3):
        wanted = _keys(targets * scale + targets.new_tensor([*offset, 0]))
        place = torch.searchsorted(keys, wanted).clamp_(max=len(keys) - 1)
        found = (keys[place] == wanted).nonzero().flatten()
        pairs.append((order[place[found]], found))
    return pairs


def convolve(x: Tensor, weights: Tensor, grad_y: Tensor, pairs: Pairs) -> list[Tensor]:
    """The output and the gradients of `x` and `weights`.

    `weights` is (taps, c_in, c_out), or (taps, 1, channels) for a depthwise convolution.
    """
    y, grad_x, grad_w = (torch.zeros_like(t, dtype=torch.float64) for t in (grad_y, x, weights))
    depthwise = weights.shape[1] != x.shape[1]
    for tap, (all_sources, all_targets) in enumerate(pairs):
        w = weights[tap].double()
        chunks = zip(all_sources.split(_CHUNK), all_targets.split(_CHUNK), strict=True)
        for sources, targets in chunks:
            a, g = x[sources].double(), grad_y[targets].double()
            y.index_add_(0, targets, a * w if depthwise else a @ w)
            grad_x.index_add_(0, sources, g * w if depthwise else g @ w.T)
            grad_w[tap] += (a * g).sum(0) if depthwise else a.T @ g
    return [y, grad_x, grad_w]


@torch.no_grad()
def check(results: list[Tensor], operands: list[Tensor], pairs: Pairs, limit: float) -> float:
    """The worst relative error of the three results of `convolve`. Raises if above `limit`."""
    x, weights, grad_y = operands
    names = "output", "input gradient", "weight gradient"
    errors = []
    for name, got, want in zip(names, results, convolve(x, weights, grad_y, pairs), strict=True):
        size = want.norm()
        errors.append((want.sub_(got).norm() / size).item())
        if not errors[-1] <= limit:
            raise ArithmeticError(f"the {name} is wrong: relative error {errors[-1]:.1e}")
    return max(errors)


def _keys(cells: Tensor) -> Tensor:
    """A number for each cell, with room for two neighbours beyond each wall."""
    x, y, z, sample = (cells + 2).unbind(1)
    return sample << 54 | x << 36 | y << 18 | z
