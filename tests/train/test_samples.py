import copy
import math

import pytest
import torch

from ocnn.octree import Points
from ocnn.train import Config, prepare
from ocnn.train._config import AugmentConfig, DataConfig, OctreeConfig, TrainConfig
from ocnn.train._config.processes import Processes
from ocnn.train._data.labels import to_indices, to_labels
from ocnn.train._data.loaders import train_loader, val_loader
from tests.train.support import ORIGIN


def test_map_coordinates_keep_their_centimetres():
    xyz = torch.tensor(ORIGIN) + torch.tensor([[0, 0, 0], [0.02, 0.04, 0.06]], dtype=torch.float64)
    cloud = prepare(Points(xyz), Config(octree=OctreeConfig(depth=4, voxel_size=0.01)), False)
    torch.testing.assert_close(cloud.points[1] * 8, torch.tensor([1.0, 2, 3]))


def test_without_a_voxel_size_the_longest_side_fills_its_share_of_the_cube():
    cloud = prepare(Points(torch.rand(50, 3) * 40), Config(octree=OctreeConfig(fill=1.0)), False)
    assert cloud.npt == 50
    assert cloud.points.abs().max() == pytest.approx(1)


def test_height_is_measured_from_the_lowest_point_in_the_window(device):
    xyz = torch.tensor([[0, 0, 10], [0.5, 0, 12], [9, 0, 15], [9, 0.5, 16]], device=device)
    config = Config(data=DataConfig(height_windows=[2, 100]))
    features = prepare(Points(xyz), config, False).features.cpu()
    heights = features.expm1() * 0.05 * torch.tensor([2, 100])
    torch.testing.assert_close(heights, torch.tensor([[0.0, 0], [2, 2], [0, 5], [1, 6]]))


def test_normals_stay_normal_to_the_surface():
    normal = torch.tensor([1.0, 2, 2]) / 3
    xyz = torch.randn(50, 3)
    plane = Points(xyz - (xyz @ normal)[:, None] * normal, normal.repeat(50, 1))
    augment = AugmentConfig([180, 180, 180], "xyz", scale=0.3, uniform_scale=False, shift=0.1)
    for _ in range(5):
        moved = prepare(plane, Config(octree=OctreeConfig(features="N"), augment=augment), True)
        assert ((moved.points - moved.points[0]) @ moved.normals[0]).abs().max() < 1e-5
        assert not torch.allclose(moved.normals[0], normal)


@pytest.mark.parametrize("white", [1, 255, 65535])
def test_augmentation_keeps_rows_together_and_its_input_unchanged(white):
    rows = torch.arange(200)
    features = torch.cat([rows[:, None], torch.rand(200, 3) * white], 1)
    cloud = Points(torch.rand(200, 3), torch.randn(200, 3), features, rows)
    before = copy.deepcopy(cloud)
    augment = AugmentConfig(
        flip="xyz",
        noise=0.01,
        drop=0.9,
        elastic=[[0.1, 0.2], [0.4, 0.8]],
        color_contrast=True,
        color_shift=0.1,
        color_noise=0.05,
    )
    data = DataConfig(fields=["row", "red", "green", "blue"])
    sample = prepare(cloud, Config(data=data, augment=augment), True)
    kept = sample.labels[:, 0]
    assert 0 < sample.npt < 200
    assert torch.equal(sample.features[:, 0].long(), kept)
    assert 0 <= sample.features[:, 1:].min() <= sample.features[:, 1:].max() <= white
    assert 0.02 < (sample.features - features[kept])[:, 1:].abs().mean() / white < 0.15
    for name in ("points", "normals", "features", "labels"):
        assert torch.equal(getattr(cloud, name), getattr(before, name))


def test_elastic_distortion_moves_near_points_alike():
    line = Points(torch.linspace(0, 1, 400)[:, None] * torch.ones(3))
    config = Config(octree=OctreeConfig(fill=0.5), augment=AugmentConfig(elastic=[[0.2, 0.4]]))
    shift = prepare(line, config, True).points - prepare(line, config, False).points
    assert shift.abs().max() > 0.02
    assert shift.diff(dim=0).abs().max() < 0.002


def test_labels_map_to_classes_and_back():
    data = DataConfig(classes={"car": [10, 252], "void": [0], "road": [-3]})
    indices = to_indices(torch.tensor([252, 10, -3, 0, 11, 999, -9]), data)
    assert indices.tolist() == [0, 0, 2, 1, -1, -1, -1]
    assert to_labels(indices, data).tolist() == [10, 10, -3, 0, 1, 1, 1]


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 5

    def __getitem__(self, index):
        return index + torch.rand(()) / 2


def epoch_of(number, rank=0, count=1, workers=0):
    processes = Processes("cpu", rank, count, count, workers)
    settings = TrainConfig(batch_size=4, samples_per_epoch=18)
    return torch.stack(list(train_loader(Noisy(), settings, processes, number)))


def test_an_epoch_draws_every_sample_equally_often_and_differently():
    assert epoch_of(0).flatten().long().bincount().tolist() == [4] * 5
    assert len(torch.cat([epoch_of(0), epoch_of(1)]).unique()) == 40


def test_batches_do_not_depend_on_workers_or_processes():
    assert torch.equal(epoch_of(3, workers=1), epoch_of(3))
    halves = [epoch_of(3, rank, count=2) for rank in range(2)]
    assert torch.equal(torch.stack(halves, 2).flatten(1), epoch_of(3))


@pytest.mark.parametrize("count", [1, 2, 4])
def test_validation_deals_each_sample_once_in_equally_many_steps(count):
    shares = [list(val_loader(range(5), 2, Processes("cpu", r, count, 1, 0))) for r in range(count)]
    assert {len(share) for share in shares} == {math.ceil(3 / count)}
    dealt = torch.cat([batch for share in shares for batch in share if batch is not None])
    assert sorted(dealt.tolist()) == [0, 1, 2, 3, 4]
