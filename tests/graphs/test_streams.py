"""The lead and the side stream of a graph change no result, whichever stream is late."""

import contextlib

import pytest
import torch

from ocnn import modules, nn
from ocnn._runtime import streams, tensor_cache
from tests.graphs.support import C, scene, step, twins
from tests.layers.support import both_modes

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:.*runs eagerly")]

DEPTH = 8
DELAY_CYCLES = 2_000_000


class ManyTables(torch.nn.Module):
    """Asks for sorted, inverse, grouped and partition plans, and for indices of rows."""

    def __init__(self, nempty, delay):
        super().__init__()
        self.nempty, self.delay = nempty, delay
        self.blocks = modules.OctreeResBlocks(C, 2 * C, 3, 1, nempty, modules.OctreeResBlock2)
        self.down = modules.OctreeConvBnRelu(2 * C, C, [3], 2, nempty)
        self.wide = nn.OctreeConv(C, C, (2, 3, 6), nempty=nempty)
        self.up = modules.OctreeDeconvBnRelu(C, C, [2], 2, nempty)
        self.upsample = nn.OctreeUpsample("nearest", nempty)

    def forward(self, data, octree, depth, points):
        self.delay()
        x = self.down(self.blocks(data, octree, depth), octree, depth)
        x = self.up(self.wide(x, octree, depth - 1), octree, depth - 1)
        # These gradients are added with atomics, so they are left out.
        coarse = nn.octree_max_pool(x.detach(), octree, depth, self.nempty)
        return x + self.upsample(coarse, octree, depth - 1)


def wait():
    torch.cuda._sleep(DELAY_CYCLES)


def delayed(function):
    return lambda *args: (wait(), function(*args))[1]


def results(nempty, delay=lambda: None):
    torch.manual_seed(0)
    model = twins(ManyTables(nempty, delay))[0]
    steps = [step(model, *scene(size, nempty, depth=DEPTH)) for size in (20_000, 30_000) * 2]
    return [tensor for out, grads in steps for tensor in (out, *grads)]


@both_modes
@pytest.mark.parametrize("late", ["main", "lead", "side"])
def test_a_late_stream_changes_no_bit(late, nempty, monkeypatch):
    with monkeypatch.context() as patch:
        for name in "using_lead_stream", "using_side_stream":
            patch.setattr(f"ocnn._graphs.recorder.{name}", lambda *_: contextlib.nullcontext())
        want = results(nempty)
    on_lead, on_side = streams.on_lead_stream, streams._Branch.run
    if late == "lead":
        monkeypatch.setattr(
            "ocnn._fusion.node.on_lead_stream", lambda f, *a: on_lead(delayed(f), *a)
        )
        monkeypatch.setattr(tensor_cache, "on_lead_stream", lambda f, *a: on_lead(delayed(f), *a))
    if late == "side":
        monkeypatch.setattr(streams._Branch, "run", lambda b, f, a: on_side(b, delayed(f), a))
    got = results(nempty, wait) if late == "main" else results(nempty)
    assert all(map(torch.equal, got, want))
