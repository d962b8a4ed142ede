"""Training warns of settings that plainly do not suit the data, and of no others."""

import pytest

from ocnn.train import Classification, Segmentation
from tests.train.support import configure, scene, write_las

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
NO_TILES = ("tiles.crop=null", "tiles.size=null", "tiles.margin=0")
ONE_CROP_A_FILE = ("train.samples_per_epoch=null", "tiles.crop=8")


@pytest.mark.parametrize(
    ("overrides", "warning"),
    [
        (["octree.voxel_size=0.05", "octree.depth=9"], "few voxels have a neighbour"),
        (["octree.voxel_size=5"], "long, so detail is lost. Lower it"),
        (["tiles.crop=2"], "a crop holds only a few"),
        (["data.height_windows=[0.1]"], "most heights are 0"),
        (ONE_CROP_A_FILE, "only 2 steps. Set train.samples_per_epoch"),
    ],
)
def test_segmentation_warns(scenes, tmp_path, overrides, warning):
    with pytest.warns(UserWarning) as caught:
        Segmentation(configure(scenes, tmp_path, *overrides)).datasets()
    assert any(warning in str(item.message) for item in caught)


def test_a_scene_that_is_scaled_to_fit_the_octree_gets_a_warning(scenes, tmp_path):
    write_las(tmp_path / "train" / "a.laz", *scene(0, 30_000))
    overrides = f"data.root={tmp_path}", "data.val=[]", "octree.voxel_size=null", *NO_TILES
    with pytest.warns(UserWarning, match="each file is scaled to fit the octree"):
        Segmentation(configure(scenes, tmp_path, *overrides)).datasets()
    Segmentation(configure(scenes, tmp_path, *overrides, "octree.depth=7")).datasets()


def test_objects_that_are_cut_off_get_a_warning(objects, tmp_path):
    with pytest.warns(UserWarning, match="The octree spans 2, .* cut off"):
        Classification(configure(objects, tmp_path, "octree.voxel_size=0.25")).datasets()


def test_suitable_settings_get_none(scenes, objects, tmp_path, recwarn):
    for overrides in ([], [*ONE_CROP_A_FILE, "train.epochs=300"]):
        Segmentation(configure(scenes, tmp_path, *overrides)).datasets()
    Classification(configure(objects, tmp_path)).datasets()
    assert not recwarn.list
