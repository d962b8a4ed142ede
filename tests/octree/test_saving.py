import copy
import io
import pickle

import pytest
import torch

from ocnn.octree import Octree, Points
from ocnn.octree._levels.store import follows_parent
from tests.octree import oracle
from tests.octree.oracle import build, random_batch


def through_torch_save(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, **options)


def through_pickle(value):
    return pickle.loads(pickle.dumps(value))


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, through_pickle, through_torch_save])
def test_copies_are_equal_and_independent(device, clone):
    cloud = random_batch(device)
    octree = build(cloud, 3, bbmin=-2, bbmax=2)
    octree.construct_all_neigh()
    octree.name = "kept"
    twin = clone(octree)
    oracle.assert_same_levels(twin, octree)
    assert twin.name == "kept" and twin.device == octree.device
    assert follows_parent(twin, 3)
    assert torch.equal(twin.neighs[3], octree.neighs[3])
    assert torch.equal(twin.to_points().points, octree.to_points().points)
    twin.octree_grow(4)
    oracle.assert_same_levels(octree, build(cloud, 3, bbmin=-2, bbmax=2))
    assert clone(cloud).batch_npt.tolist() == [40, 0, 15]
    assert torch.equal(clone(cloud).normals, cloud.normals)


def test_no_table_is_pickled():
    octree = build(random_batch())
    octree.construct_all_neigh()
    size = len(pickle.dumps(octree))
    assert octree.neighs[4].nbytes > size
    assert len(pickle.dumps(octree)) < size * 1.05


def test_an_edited_level_is_not_trusted_after_a_round_trip():
    octree = build(random_batch())
    octree.children[3][octree.children[3] == octree.children[3].max()] = -1
    oracle.assert_tables_right(through_pickle(octree), 3, 4)


def test_loading_in_inference_mode_gives_normal_tensors():
    saved = pickle.dumps(build(random_batch()))
    with torch.inference_mode():
        octree = pickle.loads(saved)
    assert not any(t.is_inference() for t in (octree.keys[4], octree.features[4], octree.nnum))


def test_the_device_follows_map_location(device):
    saved = (build(random_batch()), random_batch())
    octree, cloud = through_torch_save(saved, map_location=device)
    assert octree.device == octree.keys[4].device == cloud.device == cloud.points.device
    assert octree.device.type == device.type
    assert octree.nnum.is_cpu and cloud.batch_npt.is_cpu


def test_a_pickle_from_ocnn_2_2_is_usable(monkeypatch):
    octree = build(random_batch())
    octree.construct_all_neigh()
    names = ("depth", "full_depth", "batch_size", "keys", "children", "neighs", "points")
    names += ("normals", "features", "lut_parent", "lut_child", "lut_kernel")
    old = {name: getattr(octree, name) for name in names} | {
        "device": "cpu",
        "nnum": octree.nnum.int(),
        "nnum_nempty": octree.nnum_nempty.int(),
        "batch_nnum": torch.zeros(5, 3, dtype=torch.int32),
        "batch_nnum_nempty": torch.zeros(5, 3, dtype=torch.int32),
    }
    monkeypatch.setattr(Octree, "__getstate__", lambda self: old)
    assert b"ocnn.octree.octree" in pickle.dumps(octree)
    loaded = through_torch_save(octree)
    assert loaded.start_depth == 0 and loaded.device == torch.device("cpu")
    oracle.assert_same_levels(loaded, octree)
    assert loaded.neighs[4].tolist() == oracle.expected_table(octree, 4)
    assert torch.equal(loaded.get_input_feature("ND"), octree.get_input_feature("ND"))


@pytest.mark.parametrize("kind", [Octree, Points])
def test_a_newer_format_asks_for_an_upgrade(monkeypatch, kind):
    value = random_batch() if kind is Points else build(random_batch())
    state = value.__getstate__() | {"_format": 2}
    monkeypatch.setattr(kind, "__getstate__", lambda self: state)
    with pytest.raises(ValueError, match=r"format version 2.*upgrade ocnn"):
        through_pickle(value)


def test_moving_makes_a_new_object_only_for_another_device(device):
    cloud = random_batch(device)
    octree = build(cloud)
    octree.construct_all_neigh()
    assert octree.to(device.type) is octree and cloud.to(device.type) is cloud
    moved = octree.to("meta", non_blocking=True)
    assert moved.keys[4].is_meta and moved.normals[4].is_meta and moved.neighs[4].is_meta
    assert moved.nnum is not octree.nnum and moved.nnum.tolist() == octree.nnum.tolist()
    assert cloud.to("meta").features.is_meta and cloud.to("meta").batch_npt.is_cpu
    assert octree.keys[4].device == cloud.points.device
    assert Octree(4).to("meta").device.type == "meta"


@pytest.mark.gpu
def test_a_data_loader_pins_octrees_and_points():
    samples = [{"octree": build(random_batch()), "points": random_batch()}]
    (batch,) = torch.utils.data.DataLoader(samples, None, collate_fn=dict, pin_memory=True)
    assert batch["octree"].keys[4].is_pinned() and batch["points"].normals.is_pinned()
    oracle.assert_same_levels(batch["octree"].cuda(non_blocking=True), samples[0]["octree"])


def test_repr_gives_sizes_and_no_values():
    assert repr(Octree(3)).endswith("device='cpu', not built)")
    assert repr(build(torch.zeros(1, 3), 3)) == (
        "Octree(depth=3, full_depth=2, batch_size=1, start_depth=0, device='cpu', "
        "nnum=[1, 8, 64, 8], nnum_nempty=[1, 8, 1, 1])"
    )
    assert repr(Points(torch.zeros(5, 3), labels=torch.zeros(5))) == (
        "Points(points=(5, 3), labels=(5, 1), batch_size=1, dtype=torch.float32, device='cpu')"
    )
