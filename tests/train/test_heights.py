import shutil

import pytest
import torch

from ocnn.octree import Points
from ocnn.train import Config, Segmentation, load_task, prepare, train
from ocnn.train._config import DataConfig
from tests.train.support import as_version_1, configure


def heights(xyz, robust=None):
    config = Config(data=DataConfig(height_windows=[2, 16], robust_heights=robust))
    return prepare(Points(xyz), config, False).features


def terrain(slope=0.0, count=20_000):
    """Rough ground, 30 m wide, with a roof and with a wood whose floor gets 1 return in 20."""
    xyz = torch.rand(count, 3) * torch.tensor([30, 30, 0.1])
    xyz[(xyz[:, :2] < 10).all(1), 2] += 8
    crowns = (xyz[:, 0] > 18) & (torch.rand(count) > 0.05)
    xyz[crowns, 2] += 5 + 10 * torch.rand(int(crowns.sum()))
    xyz[:, 2] += slope * xyz[:, 1]
    return xyz


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("slope", [0, 0.3, 1])
@pytest.mark.parametrize(("places", "clump"), [(1, 1), (40, 1), (2, 10)])
def test_low_outliers_leave_the_other_heights_alone(slope, places, clump, device):
    xyz = terrain(slope)
    noise = xyz[xyz[:, 2] - slope * xyz[:, 1] < 0.2][:places].clone()
    noise[:, 2] -= 18 + 20 * torch.rand(places)
    noise = noise.repeat(clump, 1)
    noisy = torch.cat([xyz, noise + 0.01 * torch.rand_like(noise)]).to(device)
    clean = heights(xyz.to(device))

    def changed(robust):
        return ((heights(noisy, robust)[: len(xyz)] - clean).abs() > 0.05).any(1).float().mean()

    assert changed(robust=None) < 0.01 and changed(robust=False) > 0.05
    assert heights(noisy).isfinite().all()


@pytest.mark.gpu
def test_points_on_the_sides_of_cells_have_the_same_heights_on_a_gpu():
    xyz = (terrain().double() * 100).round() / 100
    torch.testing.assert_close(heights(xyz.cuda()).cpu(), heights(xyz), rtol=0, atol=1e-4)


def test_a_forest_floor_and_a_courtyard_are_ground():
    xyz = terrain()
    xyz[((xyz[:, :2] - 5).abs() < 1.5).all(1), 2] -= 8
    torch.testing.assert_close(heights(xyz), heights(xyz, robust=False))


@pytest.mark.parametrize("xyz", [[[1.0, 2, 3]], [[0.0, 0, 0], [0, 0, 5]], [[0.0, 0, 0], [9, 0, 5]]])
def test_a_cloud_without_an_area_has_no_outliers(xyz):
    assert torch.equal(heights(torch.tensor(xyz)), heights(torch.tensor(xyz), robust=False))


def test_a_model_keeps_the_heights_that_it_was_trained_on(checkpoint, tmp_path):
    assert load_task(checkpoint).config.data.robust_heights is True
    old = as_version_1(checkpoint, tmp_path / "old.ckpt")
    assert load_task(old).config.data.robust_heights is False


def test_a_run_of_version_1_keeps_its_heights_however_often_it_resumes(scenes, tmp_path):
    class Stopping(Segmentation):
        def on_train_epoch_start(self):
            if hasattr(self, "has_run"):
                raise InterruptedError
            self.has_run = True
            super().on_train_epoch_start()

    short = "train.epochs=3", "train.samples_per_epoch=1", "data.val=[]"
    config, path = configure(scenes, tmp_path, *short), tmp_path / "last.ckpt"
    with pytest.raises(InterruptedError):
        train(config, Stopping)
    shutil.move(as_version_1(path, tmp_path / "old.ckpt"), path)
    with pytest.raises(InterruptedError):
        train(config, Stopping)
    assert torch.load(path)["ocnn"]["version"] == 3
    assert train(config).config.data.robust_heights is False
    with pytest.raises(ValueError, match="robust_heights was False, is True"):
        train(configure(scenes, tmp_path, *short, "data.robust_heights=true"))
