"""Data sets as they lie on disk: with notes, links and folders of arrays."""

import numpy as np
import pytest

from ocnn.io import read_fields
from ocnn.train import Classification, Segmentation, find_files, predict
from ocnn.train._config import DataConfig
from tests.train.support import configure, intensity, scene, write_las, write_objects


def listed(root):
    return [p.relative_to(root).as_posix() for p in find_files(DataConfig(str(root)), "train")]


def write_room(folder):
    folder.mkdir(parents=True)
    for name, values in zip(
        ("coord", "segment", "intensity"), (*scene(0), intensity()), strict=True
    ):
        np.save(folder / f"{name}.npy", values)
    return folder


def test_notes_are_skipped_and_named_but_a_damaged_file_is_listed(tmp_path):
    write_las(tmp_path / "train" / "a.las", *scene(0))
    (tmp_path / "train" / "README.txt").write_text("Scans of the north site.\n")
    (tmp_path / "train" / "classes.csv").write_text("2,ground\n6,roof\n")
    (tmp_path / "train" / "cut.ply").write_bytes(b"")
    with pytest.warns(match=r"not point files: README\.txt, classes\.csv"):
        assert listed(tmp_path) == ["train/a.las", "train/cut.ply"]


def test_links_do_not_multiply_files(tmp_path):
    write_las(tmp_path / "train" / "site" / "a.las", *scene(0))
    write_las(tmp_path / "val" / "b.las", *scene(1))
    write_las(tmp_path / "elsewhere" / "c.las", *scene(2))
    links = {"here": ".", "up": "..", "alias": "site", "z.las": "site/a.las", "out": "../elsewhere"}
    for name, target in links.items():
        (tmp_path / "train" / name).symlink_to(target)
    (tmp_path / "elsewhere" / "back").symlink_to("../train")
    assert listed(tmp_path) == ["train/out/c.las", "train/site/a.las"]


@pytest.mark.parametrize("link", ["symlink_to", "hardlink_to"])
def test_a_validation_file_that_is_a_link_to_a_training_file_is_refused(scenes, tmp_path, link):
    (tmp_path / "val").mkdir()
    getattr(tmp_path / "val" / "b.las", link)(write_las(tmp_path / "train" / "a.las", *scene(0)))
    with pytest.raises(ValueError, match=r"b\.las, which is the same file as .*a\.las, is in both"):
        Segmentation(configure(scenes, "unused", f"data.root={tmp_path}")).datasets()


def test_a_link_is_not_a_class(tmp_path):
    root = write_objects(tmp_path, "{split}/{name}")
    (root / "train" / "latest").symlink_to(".")
    assert list(Classification(configure(root, "unused")).config.data.classes) == ["pole", "slab"]
    (root / "train" / "rod").symlink_to("pole")
    with pytest.raises(ValueError, match="which is of another class"):
        Classification(configure(root, "unused")).datasets()


def test_a_folder_of_arrays_is_one_scene(checkpoint, tmp_path):
    room = write_room(tmp_path / "train" / "area" / "room")
    assert listed(tmp_path) == ["train/area/room"]
    for place, copy in ((room, "room"), (tmp_path / "train", "area/room")):
        report = predict(checkpoint, [place], tmp_path / "out", preview=False)
        assert report.written == {room: tmp_path / "out" / copy}
        assert (read_fields(report.written[room])["label"] == scene(0)[1]).mean() > 0.9
        assert report.scores["accuracy"] > 90
    for output in (room, room.parent):
        assert "never overwritten" in predict(checkpoint, [room], output).failed[room]
