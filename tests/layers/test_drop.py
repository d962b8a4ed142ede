import pytest
import torch

from ocnn import nn
from tests.layers.support import both_modes, build, clouds, features
from tests.tolerances import assert_close


def draws(count, keep, device):
    """The next draws of the device's generator, which is then put back."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        return torch.empty(count, 1, device=device).bernoulli_(keep)


@both_modes
@pytest.mark.parametrize("scale", [False, True])
def test_whole_samples_are_dropped_by_one_draw_each(device, nempty, scale):
    octree = build(clouds([5] * 12)).to(device)
    data, kept = features(octree, 4, nempty), draws(12, 0.6, device)
    assert 0 < kept.sum() < 12
    want = data * kept[octree.batch_id(4, nempty)] / (0.6 if scale else 1)
    assert_close(nn.OctreeDropPath(0.4, nempty, scale)(data, octree, 4), want)


def test_given_batch_ids_replace_those_of_the_octree(device):
    octree = build(clouds([5] * 12)).to(device)
    sample = torch.randint(12, (40,), device=device)
    data, kept = torch.randn(40, 3, device=device), draws(12, 0.5, device)
    assert_close(nn.OctreeDropPath(0.5)(data, octree, 4, sample), 2 * data * kept[sample])


def test_drop_path_draws_for_each_row(device):
    data, kept = torch.randn(30, 2, 3, device=device), draws(30, 0.75, device)
    assert_close(nn.DropPath(0.25, nempty=True)(data, depth=4), data * kept[:, None] / 0.75)


def test_evaluation_and_probability_zero_return_the_input_and_probability_one_zeros():
    octree = build()
    data = features(octree, 4, False)
    for cls, arguments in [(nn.OctreeDropPath, (data, octree, 4)), (nn.DropPath, (data,))]:
        assert cls(0.5).eval()(*arguments) is data
        assert cls(0.0)(*arguments) is data
        assert not cls(1.0)(*arguments).any()
