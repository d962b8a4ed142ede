"""A validation share of a flat folder, and points drawn from meshes."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from ocnn.train import Clouds, Config, evaluate, find_files, train
from tests.train.support import ONE_STEP, configure, scene, write_las


def split(root, share, count=0):
    root.mkdir(exist_ok=True)
    for number in range(count):
        (root / f"{number}.ply").touch()
    data = Config().data
    data.root, data.val_share = str(root), share
    return [{path.name for path in find_files(data, name)} for name in ("train", "val")]


@pytest.mark.parametrize(
    ("count", "share", "held"), [(20, 0.25, 5), (2, 0.01, 1), (3, 0.99, 2), (7, 0.3, 2)]
)
def test_a_share_divides_the_files_wherever_they_lie(tmp_path, count, share, held):
    training, validation = split(tmp_path / "a", share, count)
    assert (len(training), len(validation), len(training | validation)) == (
        count - held,
        held,
        count,
    )
    assert split(Path(shutil.move(tmp_path / "a", tmp_path / "b")), share) == [training, validation]


def test_a_new_file_moves_at_most_one_other(tmp_path):
    before = split(tmp_path, 0.3, 5)
    for count in range(6, 30):
        after = split(tmp_path, 0.3, count)
        assert len((before[0] & after[1]) | (before[1] & after[0])) <= 1
        before = after


def test_a_share_is_refused_beside_a_validation_folder_or_of_one_file(scenes, tmp_path):
    with pytest.raises(ValueError, match=r"Both data\.val_share and data\.val"):
        split(scenes, 0.5)
    with pytest.raises(ValueError, match="too few to spare one"):
        split(tmp_path, 0.5, 1)
    with pytest.raises(FileNotFoundError, match=r"set data\.val_share="):
        split(tmp_path, 0)


def test_a_flat_folder_trains_and_keeps_its_split(scenes, tmp_path, capsys):
    root = tmp_path / "flat"
    for seed in range(2):
        write_las(root / f"{seed}.las", *scene(seed))
    config = configure(
        scenes, tmp_path / "run", *ONE_STEP, f"data.root={root}", "data.val_share=.5"
    )
    scores, (held_out,) = train(config).last_scores, find_files(config.data, "val")
    assert f"Held out: {held_out.name}\n" in capsys.readouterr().out
    assert evaluate(config.output, device="cpu").scores == scores != {}
    for seed in range(2, 8):
        write_las(root / f"{seed}.las", *scene(seed))
    assert len(find_files(config.data, "val")) == 4
    assert train(config).last_scores == scores
    held_out.rename(root / "renamed.las")
    with pytest.raises(
        ValueError, match=f"None of the files that the run held out, such as {held_out.name}"
    ):
        train(config)


def test_each_class_gives_its_share(objects, tmp_path, capsys):
    for name in ("pole", "slab"):
        shutil.copytree(objects / name / "train", tmp_path / "flat" / name)
    overrides = f"data.root={tmp_path / 'flat'}", "data.val_share=0.25"
    scores = train(configure(objects, tmp_path / "run", *ONE_STEP, *overrides)).last_scores
    assert "6 for training, 2 for validation" in capsys.readouterr().out
    assert {"iou/pole", "iou/slab"} <= scores.keys()


def test_meshes_are_sampled_and_clouds_among_them_are_not(tmp_path):
    (tmp_path / "a.off").write_text("OFF\n3 1 0\n0 0 0\n3 0 0\n0 3 0\n3 0 1 2\n")
    (tmp_path / "b.obj").write_text("v 0 0 0\nv 1 1 1\n")
    config = Config()
    config.data.mesh_samples = 4000
    mesh, cloud = (Clouds([tmp_path / name], config)[0] for name in ("a.off", "b.obj"))
    assert (mesh.npt, cloud.npt) == (4000, 2)
    np.testing.assert_allclose(mesh.points.mean(0), [1, 1, 0], atol=0.05)
    assert torch.equal(Clouds([tmp_path / "a.off"], config)[0].points, mesh.points)
