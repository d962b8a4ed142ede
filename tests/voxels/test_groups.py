"""Sums, means and maxima over groups of rows, against a loop over the groups."""

import pytest
import torch

from ocnn._ops import Groups
from tests.tolerances import assert_close, assert_each_close


@pytest.mark.parametrize("reduction", ["sum", "mean", "max"])
@pytest.mark.parametrize("rows, count", [(0, 2), (1, 1), (40, 30), (512, 1), (3000, 4)])
def test_values_and_gradients(reduction, rows, count, device):
    of_row = torch.randint(-1, count, (rows,)).clamp(max=max(0, count - 2))  # The last is empty.
    x = torch.randn(rows, 3, dtype=torch.float64, device=device, requires_grad=True)
    groups = Groups(of_row.to(device), count)
    reduce = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax}[reduction]
    parts = [x[of_row == group] for group in range(count)]
    want = torch.stack([reduce(part, 0) if len(part) else part.sum(0) for part in parts])
    got, grad = getattr(groups, reduction)(x), torch.randn_like(want)
    assert_each_close(*([out, *torch.autograd.grad(out, x, grad)] for out in (got, want)))
    assert_close(groups.spread(grad), grad[of_row] * (of_row >= 0)[:, None].to(device))


def test_a_mean_in_half_precision_does_not_overflow(device):
    x = torch.full((5000, 2), 100.0, dtype=torch.float16, device=device)
    assert Groups(torch.zeros_like(x[:, 0]).long(), 1).mean(x).tolist() == [[100, 100]]


def test_a_maximum_keeps_nan_and_gives_a_tie_to_the_first_row(device):
    x = torch.tensor([[1, 2, -torch.inf], [torch.nan, 2, -torch.inf]], device=device)
    out = Groups(torch.zeros(2, device=device).long(), 1).max(x.requires_grad_())
    out.backward(torch.ones_like(out))
    assert out[0, 0].isnan() and out[0, 1:].tolist() == [2, -torch.inf]
    assert x.grad.tolist() == [[0, 1, 1], [1, 0, 0]]


def test_higher_and_forward_derivatives_and_transforms():
    groups = Groups(torch.tensor([1, 0, -1, 1, 1]), 2)
    x = torch.randn(5, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: groups.standardize(x, 1e-3), x)
    assert_close(torch.func.jvp(groups.sum, (x,), (x,))[1], groups.sum(x))
    assert_close(torch.func.grad(lambda x: groups.sum(x).sum())(x), groups.spread(x[:2] * 0 + 1))
