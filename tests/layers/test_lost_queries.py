"""Queries that are not finite: an error, or else a row of NaN."""

import pytest
import torch

import ocnn
from ocnn import nn
from ocnn.nn import octree_interp
from tests.layers.support import build, clouds, features, queries
from tests.tolerances import assert_close

both_methods = pytest.mark.parametrize("method", ["linear", "nearest"])


@pytest.fixture
def unchecked(monkeypatch):
    """Has the CPU run the code of a GPU."""
    monkeypatch.setattr(octree_interp, "host_can_check", lambda pts: False)


def at_the_wall(pts):
    return torch.cat([pts[:, :3].clamp(-1, 1), pts[:, 3:]], 1)


def spoiled(pts):
    """Three that are not finite, and then the others as they were."""
    pts = pts.clone()
    pts[0, 2], pts[1, 0], pts[2, 1] = torch.nan, torch.inf, -torch.inf
    return pts


@both_methods
def test_the_host_refuses_many_far_queries_unless_they_are_to_get_zeros(method):
    octree, pts = build(), queries(clouds())
    data, pts[:17, 0] = features(octree, 4, False), 1.6
    assert_close(*(nn.OctreeInterp(method)(data, octree, 4, p) for p in (pts, at_the_wall(pts))))
    pts[17, 0] = 1.6
    with pytest.raises(ValueError, match=r"Many query points are far outside.*query_points"):
        nn.OctreeInterp(method)(data, octree, 4, pts)
    assert not nn.OctreeInterp(method, bound_check=True)(data, octree, 4, pts)[3].any()


@both_methods
@pytest.mark.parametrize("bound_check", [False, True])
@pytest.mark.parametrize("corner", [(-1, -1, -1), (10, -20, 30)])
def test_a_lost_row_is_nan_and_spoils_nothing(
    octree, device, unchecked, method, bound_check, corner
):
    def read(pts):
        x, pts = data.clone().requires_grad_(), pts.clone().requires_grad_()
        box = corner, [c + 2 for c in corner]
        out = nn.OctreeInterp(method, False, bound_check)(x, octree, 4, pts, *box)
        return out, *torch.autograd.grad(out.square().sum(), (x, pts), materialize_grads=True)

    data, lost = features(octree, 4, False), 3
    pts = spoiled(queries(clouds()) + torch.tensor([*corner, -1]) + 1).to(device)
    (out, data_grad, pts_grad), want = read(pts), read(pts[lost:])
    assert out[:lost].isnan().all() and not pts_grad[:lost].any()
    assert_close(out[lost:], want[0])
    assert_close(data_grad, want[1])
    torch.testing.assert_close(pts_grad[lost:], want[2])


@both_methods
@pytest.mark.filterwarnings("ignore")
def test_a_recorded_graph_gives_nan_too(octree, device, method):
    class Reader(torch.nn.Module):
        def forward(self, data, pts):
            return getattr(nn, f"octree_{method}_pts")(data, octree, 4, pts)

    data, pts = features(octree, 4, False), queries(clouds()).to(device)
    pts[:, :3] = (pts[:, :3] + 1) * 8
    want = Reader()(data.requires_grad_(), pts)
    for recorded in (
        torch.compile(Reader(), fullgraph=True, backend="aot_eager"),
        torch.jit.trace(Reader(), (data, pts)),
        torch.export.export(Reader(), (data, pts)).module(),
        lambda data, pts: torch.vmap(Reader(), (None, 0))(data, pts[None])[0],
    ):
        got = recorded(data, spoiled(pts))
        assert got[:3].isnan().all()
        assert_close(got[3:], want[3:])


@both_methods
@pytest.mark.parametrize("name", ["SegNet", "UNet"])
def test_a_model_keeps_nan_out_of_its_batch_norm(octree, device, unchecked, method, name):
    class SmallUNet(ocnn.models.UNet):
        def config_network(self):
            super().config_network()
            self.encoder_channel, self.encoder_blocks = [8, 8], [1]
            self.decoder_channel, self.decoder_blocks = [8, 8], [1]

    model = SmallUNet(3, 2, method) if name == "UNet" else ocnn.models.SegNet(3, 2, 1, method)
    data, pts = features(octree, 4, False), spoiled(queries(clouds())).to(device)
    scores = model.to(device)(data, octree, 4, pts)
    scores.square().sum().backward()
    assert scores[:3].isnan().all() and scores[3:].isfinite().all()
    assert all(weights.grad.isfinite().all() for weights in model.parameters())
    assert all(statistic.isfinite().all() for statistic in model.buffers())
    assert_close(model.eval()(data, octree, 4, pts)[3:], model(data, octree, 4, pts[3:]))
