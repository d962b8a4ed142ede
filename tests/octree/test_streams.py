"""Cached tables, plans and constants are written before any stream or graph reads them."""

import contextlib

import pytest
import torch

from ocnn import nn
from ocnn._runtime import TensorCache, device_constant, tensor_cache
from ocnn.octree._levels import neighbors
from tests.conv.oracle import features, make_octree

GPU = torch.device("cuda", 0)


def test_a_value_built_in_a_capture_serves_that_capture_alone(monkeypatch):
    cache, built = TensorCache(torch.device("cpu")), []

    def get_in(queue):
        monkeypatch.setattr(tensor_cache, "current_queue", lambda device: queue)
        return cache.get("key", lambda: built.append(queue) or [len(built)])

    queues = [("capture", 1), ("capture", 1), ("capture", 2), 0, ("capture", 3), 0]
    assert [get_in(queue) for queue in queues] == [[1], [1], [2], [3], [3], [3]]


@pytest.mark.gpu
@pytest.mark.parametrize("abandoned", [False, True])
def test_a_layer_first_run_in_a_capture_is_right_without_a_replay(abandoned, monkeypatch):
    layer = nn.OctreeConv(16, 16, nempty=True).cuda()
    twin, octree = make_octree(device=GPU), make_octree(device=GPU)
    data, tables, build_table = features(layer, octree, 4).detach(), [], neighbors._build_table
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        want = layer(data, twin, 4)
        monkeypatch.setattr(
            neighbors, "_build_table", lambda *a: tables.append(a) or build_table(*a)
        )
        with contextlib.suppress(KeyError), torch.cuda.graph(graph):
            captured = [layer(data, octree, 4) for _ in range(3)]
            if abandoned:
                raise KeyError
        assert len(tables) == 1
        assert torch.equal(layer(data, octree, 4), want)
    graph.replay()
    assert torch.equal(captured[-1], want)


@pytest.mark.gpu
@pytest.mark.parametrize("busy_is_default", [False, True])
def test_a_second_stream_waits_for_the_stream_that_builds(busy_is_default):
    busy = torch.cuda.default_stream() if busy_is_default else torch.cuda.Stream()
    idle, cache = torch.cuda.Stream(), TensorCache(GPU)
    constant = device_constant(lambda: torch.arange(4096))
    # Loading a kernel or reserving memory would synchronise, and hide the fault.
    for stream in (busy, idle):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(1)
            blocks = [
                torch.full((4096,), 7, device=GPU) + torch.arange(4096, device=GPU) for _ in "abcd"
            ]
            del blocks
    torch.cuda.synchronize()

    def read():
        return cache.get("key", lambda: torch.arange(4096, device=GPU)) + constant(GPU)

    with torch.cuda.stream(busy):
        torch.cuda._sleep(500_000_000)
        read()
    with torch.cuda.stream(idle):
        got = read()
    torch.cuda.synchronize()
    assert torch.equal(got.cpu(), 2 * torch.arange(4096))
