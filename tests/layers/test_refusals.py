"""Bad arguments get an error that names the cause."""

import pytest
import torch

from ocnn import models, modules, nn
from ocnn.octree import Octree, Points, init_octree, merge_points
from tests.layers.support import build, features


@pytest.mark.parametrize(
    ("cls", "arguments", "cause"),
    [
        (nn.OctreeInterp, ["linaer"], "method 'linaer'"),
        (nn.OctreeUpsample, ["cubic"], "method 'cubic'"),
        (nn.OctreeAvgPool, [5, 1], "kernel_size"),
        (nn.OctreeAvgPool, [2, 3], "stride"),
        (nn.OctreeGroupNorm, [18, 4], "equal groups"),
        (nn.OctreeGroupNorm, [8, 0], "group=0"),
        (nn.OctreeNorm, [8, "layer_norm"], "norm_type"),
        (nn.OctreeDropPath, [1.5], "drop_prob"),
        (nn.DropPath, [-0.1], "drop_prob"),
        (modules.OctreeResBlock, [8, 8, 3], "stride"),
        (modules.OctreeResBlock, [8, 2], "bottleneck=4"),
    ],
)
def test_bad_settings(cls, arguments, cause):
    with pytest.raises(ValueError, match=cause):
        cls(*arguments)


BAD_CALLS = {
    r"shape \(N, 4\)": lambda x, o: nn.OctreeInterp()(x, o, 3, torch.zeros(5, 3)),
    "NaN or infinite": lambda x, o: nn.OctreeInterp()(x, o, 3, torch.full((1, 4), torch.nan)),
    "are on meta": lambda x, o: nn.OctreeInterp()(x, o, 3, torch.zeros(5, 4, device="meta")),
    "bbmax above bbmin": lambda x, o: nn.OctreeInterp()(x, o, 3, torch.zeros(5, 4), 1, -1),
    "target_depth=2": lambda x, o: nn.OctreeUpsample()(x, o, 3, 2),
    "depth 5": lambda x, o: nn.OctreeUpsample()(x, o, 3, 5),
    "indices has shape": lambda x, o: nn.octree_max_unpool(x, torch.zeros(2, 4).long(), o, 3),
    "root": lambda x, o: nn.octree_max_pool(x[:2], o, 0),
    "in_channels=8": lambda x, o: nn.OctreeGroupNorm(8, 2)(x, o, 3),
    r"shape \(rows, channels\)": lambda x, o: nn.octree_global_pool(x[:, 0], o, 3),
    "pass the octree": lambda x, o: nn.OctreeNorm(4, "group_norm")(x),
    "columns have shape": lambda x, o: nn.col2octree(x[:, None], o, 3),
    "one key per row": lambda x, o: nn.search_value(x, o.key(2), o.key(3)),
    "one device": lambda x, o: nn.search_value(x, o.key(3), o.key(3).to("meta")),
    "depth 4 with nempty=False": lambda x, o: nn.OctreeDropPath(0.5)(x, o, 4),
}


@pytest.mark.parametrize("cause", BAD_CALLS)
def test_bad_calls(cause):
    octree = build()
    with pytest.raises(ValueError, match=cause):
        BAD_CALLS[cause](features(octree, 3, False, 4), octree)


LAYERS = [
    nn.OctreeAvgPool(2, 2),
    nn.OctreeUpsample("linear"),
    nn.OctreeGroupNorm(4, 1),
    nn.OctreeDropPath(0.5),
]


@pytest.mark.parametrize("layer", LAYERS, ids=lambda layer: type(layer).__name__)
def test_integers_and_arrays_are_refused_where_features_are_blended(layer):
    octree = build()
    data = features(octree, 3, False, 4)
    with pytest.raises(TypeError, match="floating-point"):
        layer(data.long(), octree, 3)
    with pytest.raises(TypeError, match="tensor"):
        layer(data.numpy(), octree, 3)


def test_upsampling_into_a_level_that_a_split_made_obsolete():
    octree = init_octree(3, 2)
    octree.octree_grow(3)
    octree.octree_split(torch.arange(64) < 5, 2)
    with pytest.raises(ValueError, match=r"octree_grow"):
        nn.OctreeUpsample("nearest")(torch.zeros(64, 1), octree, 2)


def test_an_autoencoder_does_not_take_two_half_full_levels_for_one_sample():
    half = Points(torch.rand(500, 3) * torch.tensor([1, 2, 2]) - 1)
    octree = Octree(3, full_depth=1, batch_size=2)
    octree.build_octree(merge_points([half, half]))
    assert octree.nnum[2] == 8**2
    with pytest.raises(ValueError, match="the model's full_depth"):
        models.AutoEncoder(3, 3, 3, full_depth=2, feature="P")(octree, update_octree=True)
