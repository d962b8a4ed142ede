"""The layers can be captured as graphs on a fixed octree."""

import pytest
import torch

from ocnn import nn
from tests.layers.support import build, clouds, features, queries
from tests.tolerances import assert_close


class OnFixedOctree(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.octree, self.pts = build(), queries(clouds())
        self.norm = nn.OctreeGroupNorm(4, 1, nempty=True)
        self.upsample = nn.OctreeUpsample("nearest", nempty=True)
        self.interp = nn.OctreeInterp("linear", nempty=True)

    def forward(self, data):
        data = nn.octree_max_pool(self.norm(data, self.octree, 4), self.octree, 4, True)
        return self.interp(self.upsample(data, self.octree, 3), self.octree, 4, self.pts)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.*")
@pytest.mark.parametrize(
    "capture",
    [torch.jit.trace, lambda model, inputs: torch.export.export(model, inputs).module()],
    ids=["trace", "export"],
)
def test_a_captured_graph_computes_the_same_on_new_features(capture):
    model = OnFixedOctree()
    example, data = (features(model.octree, 4, True, 4) for _ in range(2))
    want = model(data)
    assert_close(capture(model, (example,))(data), want)
