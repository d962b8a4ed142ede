"""Random neighbour tables, and convolution over them by brute force in float64."""

import torch
import torch.nn.functional as F


def random_table(targets, sources, taps, density=0.4):
    """No column names a row twice. Tap 1 is dead everywhere, and tap 0 nearly full."""
    size = max(targets, sources)
    table = torch.stack([torch.randperm(size)[:targets] for _ in range(taps)], 1)
    chance = torch.tensor([0.95, 0.0, *[density] * (taps - 2)])
    return table.masked_fill((table >= sources) | (torch.rand(table.shape) >= chance), -1).int()


def brute_force(table, x, weights, grad):
    """The output and the gradients of `x` and `weights`, which are (taps, in, out)."""
    x, weights = (t.detach().cpu().double().requires_grad_() for t in (x, weights))
    gathered = F.pad(x, (0, 0, 0, 1))[table.cpu().long()]
    out = torch.einsum("nki,kio->no", gathered, weights)
    return out, *torch.autograd.grad(out, (x, weights), grad.cpu().double())
