import copy
import random

import torch
from torch import nn as tnn

import ocnn
from ocnn import nn
from ocnn.octree import Octree, Points
from tests.conftest import INTERPRETED
from tests.graphs.conftest import DEVICE, ON_GPU
from tests.tolerances import assert_each_close

DEPTH = 4
C = 16 if ON_GPU else 4
# The kernels need float32. PyTorch's path runs in float64, where no ReLU flips by rounding.
DTYPE = torch.float32 if ON_GPU or INTERPRETED else torch.float64
GRADIENTS = ("switching", DTYPE) if torch.float32 == DTYPE else ("layers", DTYPE)
VALUES = "layers", DTYPE


def scene(points, nempty=True, samples=3, depth=DEPTH, channels=C, seed=None):
    """Features, their octree, the depth and the query points, of `samples` flat clouds."""
    # With a generator of their own, the points are the same whatever the number of channels.
    places, values = (torch.Generator().manual_seed(points if seed is None else seed) for _ in "ab")
    clouds = []
    for size in range(points, points + 7 * samples, 7):
        xyz = torch.rand(size, 3, generator=places) * torch.tensor([1, 1, 0.2])
        clouds.append(Points(xyz, features=torch.randn(size, channels, generator=values)))
    octree = Octree.from_points(clouds, depth=depth).to(DEVICE)
    data = octree.get_input_feature("F", nempty).to(DTYPE)
    return data, octree, depth, octree.query_points


def twins(model, dtype=DTYPE):
    """The model graphed, and an eager copy."""
    model = model.to(DEVICE, dtype)
    eager = copy.deepcopy(model)
    return ocnn.graphed(model), eager


def step(model, data, *rest):
    """The output, and the gradients of the features and of each parameter."""
    data = data.detach().requires_grad_()
    random.seed(len(data))
    torch.manual_seed(len(data))
    out = model(data, *rest)
    weights = torch.arange(out.numel(), device=out.device).view(out.shape).sin()
    sources = [data, *model.parameters()]
    grads = torch.autograd.grad((out * weights).sum(), sources, allow_unused=True)
    return out, grads


def is_replayed(out):
    return type(out.grad_fn).__name__ == "_GraphedBackward"


def assert_same_step(graphed, eager, *inputs, replayed=True):
    (got, got_grads), (want, want_grads) = step(graphed, *inputs), step(eager, *inputs)
    assert replayed in (None, is_replayed(got))
    assert_each_close([got, *graphed.buffers()], [want, *eager.buffers()], VALUES)
    assert [grad is None for grad in got_grads] == [grad is None for grad in want_grads]
    given = ([grad for grad in grads if grad is not None] for grads in (got_grads, want_grads))
    assert_each_close(*given, GRADIENTS)


def assert_same_steps(graphed, eager, scenes, replayed=True):
    """The first step is the one that the model is learnt in. `replayed` is for the others."""
    for number, inputs in enumerate(scenes):
        assert_same_step(graphed, eager, *inputs, replayed=replayed if number else None)


def warm_twins(model):
    """As `twins`, after a call, so that the next is replayed."""
    pair = twins(model)
    for one in pair:
        one(*scene(10))
    return pair


class Around(tnn.Module):
    """A convolution, then `middle(self, features, octree)`, and then another convolution."""

    def __init__(self, middle=lambda self, x, octree: x, **children):
        super().__init__()
        self.first, self.last = (nn.OctreeConv(C, C, nempty=True) for _ in "ab")
        self.norm, self.middle = tnn.BatchNorm1d(C), middle
        for name, child in children.items():
            setattr(self, name, child)

    def forward(self, data, octree, depth, points=None):
        x = self.norm(self.first(data, octree, depth))
        return self.last(self.middle(self, x, octree), octree, depth)
