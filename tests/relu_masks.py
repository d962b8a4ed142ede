"""Makes an oracle's ReLUs pass the same units as those of the run that it checks.

Rounding flips a ReLU whose input is near zero, and that unit's gradient is then wholly different.
With the flips taken away, gradients in half precision can be compared closely.
"""

import contextlib

import pytest
import torch
from torch.nn import functional

from ocnn._fusion import head, stages


def on_points(out, places):
    """What a head that runs on nodes gives each query. A lost one is counted in a row of zeros."""
    turn = torch.arange(len(places), device=places.device) % head._ZERO_ROWS
    return out[places.where(places < len(out) - 1, len(out) - 1 - head._ZERO_ROWS + turn)]


@contextlib.contextmanager
def record_relus():
    """Yields a list that gets the mask of each ReLU, fused or not, in the order of their calls."""
    masks, relu, fused_norm = [], functional.relu, stages.BatchNorm.forward

    def recorded_relu(*args, **kwargs):
        out = relu(*args, **kwargs)
        masks.append(out > 0)
        return out

    def recorded_norm(norm, y, sums, residual, activation, tape):
        out = fused_norm(norm, y, sums, residual, activation, tape)
        if activation is stages.ACTIVATIONS[True]:
            masks.append((on_points(out, norm.repeats[0][1]) if norm.repeats else out) > 0)
        return out

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(functional, "relu", recorded_relu)
        patch.setattr(stages.BatchNorm, "forward", recorded_norm)
        yield masks


@contextlib.contextmanager
def replay_relus(masks):
    """A wrong mask still shows, since the oracle checks that it flips only inputs near zero."""
    waiting = list(masks)

    def masked(x, inplace=False):
        out = x * waiting.pop(0).to(x.device)
        assert (out - x.clamp(min=0)).norm() <= 0.02 * x.norm()
        return out

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(functional, "relu", masked)
        yield
    assert not waiting
