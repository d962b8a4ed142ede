"""Which crops training takes, what it holds out of a lone file, and where it keeps the points."""

import pickle
import shutil
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ocnn.train import Segmentation, evaluate, inspect_data, load_config, train
from ocnn.train._config import Processes
from ocnn.train._data import Scales, train_loader
from ocnn.train._survey import Buckets, LabelledCrops
from tests.train.support import GROUND, NOISE, ONE_STEP, ORIGIN, ROOF, configure, scene, write_las
from tests.train.test_surveys import LABELS, XYZ, use_small_batches, write


@given(
    st.lists(st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 9)))),
    st.sampled_from([0, 100, 10**6]),
    st.integers(1, 20),
)
def test_buckets_give_back_their_rows_in_order(batches, room, most):
    buckets, expected, total = Buckets(room), {key: [] for key in "abc"}, 0
    for runs in batches:
        rows = np.arange(total, total + sum(count for _, count in runs))
        buckets.assign(buckets.store(rows), [key for key, _ in runs], [count for _, count in runs])
        for key, count in runs:
            expected[key] += range(total, total := total + count)
    for key, rows in expected.items():
        assert (buckets.read(key).tolist(), buckets.count(key)) == (rows, len(rows))
        assert [row for piece in buckets.pieces(key, most) for row in piece] == rows


def crops_of(scenes, files, *overrides):
    return LabelledCrops(files, configure(scenes, "unused", *overrides), Scales())


def test_a_crop_is_every_point_of_a_full_square_and_reads_little_else(
    scenes, tmp_path, monkeypatch
):
    use_small_batches(monkeypatch, 700)
    order = np.random.default_rng(0).permutation(len(XYZ))
    crops = crops_of(scenes, [write(tmp_path / "a.laz", order)], "tiles.crop=5", "data.cache_mb=0")
    read, real = [], Buckets._read
    monkeypatch.setattr(Buckets, "_read", lambda *a: read.append(a[2]) or real(*a))
    widths = []
    for column, _ in crops.some_crops():
        low, high = column.points.amin(0).numpy() - 1e-6, column.points.amax(0).numpy() + 1e-6
        assert column.npt == ((low <= XYZ) & (high >= XYZ))[:, :2].all(1).sum()
        widths.append((high - low)[:2])
    assert 4 < np.min(widths) <= np.max(widths) <= 5.001
    assert sum(read) / len(widths) < len(XYZ) / 6


@pytest.mark.parametrize(("rare_share", "roof", "few"), [(0, 0.02, 0.05), (0.5, 0.26, 0.15)])
def test_centres_follow_the_labelled_points_and_favour_rare_classes(
    scenes, tmp_path, rare_share, roof, few
):
    xyz = scene(0, 2000)[0]
    labels = {"none": [NOISE] * 2000, "few": [GROUND] * 50 + [NOISE] * 1950}
    labels["many"] = [ROOF] * 20 + [GROUND] * 930 + [NOISE] * 1050
    files = [write_las(tmp_path / f"{name}.laz", xyz, labels[name]) for name in labels]
    # Each file lies in one cell, and the two with ground get equal parts of its rare share.
    crops = crops_of(scenes, files, f"tiles.rare_share={rare_share}", "tiles.crop=20")
    drawn = [crops._labelled_point(quantile) for quantile in np.linspace(1e-9, 1, 1500)]
    rows = np.array([abs(xyz - centre).sum(1).argmin() for _, centre in drawn])
    numbers = np.array([number for number, _ in drawn])
    assert (rows < np.array([0, 50, 950])[numbers]).all()
    assert ((numbers == 2) & (rows < 20)).mean() == pytest.approx(roof, abs=0.002)
    assert (numbers == 1).mean() == pytest.approx(few, abs=0.002)


@pytest.mark.parametrize("files", [1, 4])
def test_the_crops_of_a_batch_come_from_different_places(scenes, tmp_path, files):
    """Four places with equally many labels, in one file or in four."""
    places = np.repeat(np.arange(4), 200)
    xyz = np.tile(scene(0, 200)[0], (4, 1)) + places[:, None] * [500, 0, 0]
    paths = [
        write_las(tmp_path / f"{i}.laz", xyz[rows], [GROUND] * len(rows), intensity=places[rows])
        for i, rows in enumerate(np.split(np.arange(800), files))
    ]
    crops = crops_of(scenes, paths, "train.batch_size=4", "train.samples_per_epoch=40")
    batches = [*train_loader(crops, crops.config.train, Processes("cpu", 0, 1, 1, 0), 0)]
    assert [batch.features[:, 0].unique().tolist() for batch in batches] == [[0, 1, 2, 3]] * 10


def test_a_crop_high_up_has_its_heights_above_the_ground(scenes, tmp_path):
    xyz = np.r_[XYZ[:600], XYZ[:50] + np.array([0, 0, 200])]
    source = write_las(tmp_path / "a.laz", xyz, [NOISE] * 600 + [ROOF] * 50)
    crop = crops_of(scenes, [source])[0]
    assert crop.npt > 5 and (crop.labels == 1).all()
    assert crop.features[:, -1].min() > np.log1p(190 / 0.4)


def test_a_loader_that_is_not_forked_is_handed_the_scratch_file():
    buckets = Buckets(room=0)
    buckets.add("key", np.arange(9))
    copy = pickle.loads(ForkingPickler.dumps(buckets))
    del buckets
    assert copy.read("key").tolist() == [*range(9)]


def test_a_lone_file_is_divided_by_area_and_stays_so(scenes, tmp_path):
    write(tmp_path / "data" / "a.laz")
    settings = f"data.root={tmp_path / 'data'}", "data.val_share=0.25", *ONE_STEP
    task = train(configure(scenes, tmp_path / "run", *settings))
    is_held = task.held_out_area.holds(XYZ.T)
    assert is_held[LABELS != NOISE].mean() == pytest.approx(0.25, abs=0.01)
    evaluation = evaluate(tmp_path / "run")
    assert evaluation.scores == task.last_scores
    assert evaluation.confusion.sum() == (is_held & (LABELS != NOISE)).sum()
    with pytest.warns(UserWarning, match="training split"):
        evaluate(tmp_path / "run", tmp_path / "data")

    shutil.copy(scenes / "train" / "0.laz", tmp_path / "data")
    again = train(configure(scenes, tmp_path / "run", *settings))
    assert (again.held_out, again.last_scores) == (["a.laz"], task.last_scores)
    columns = torch.cat([column.points for column, _ in again.datasets()[0].some_crops()])
    assert not task.held_out_area.holds(columns.numpy().T).any()


def test_the_strip_leaves_every_class_in_training(scenes, tmp_path):
    x, y = (XYZ - ORIGIN)[:, :2].T
    write_las(tmp_path / "a.laz", XYZ, np.where((x > 29) & (y < 3), ROOF, GROUND))
    task = Segmentation(configure(scenes, "unused", f"data.root={tmp_path}", "data.val_share=0.2"))
    assert task.datasets()[0].census().counts.min() > 0


def test_inspect_gives_a_lone_file_a_validation_strip(tmp_path):
    inspect_data(write(tmp_path / "a.laz")).write_config(tmp_path / "site.yaml")
    task = Segmentation(load_config(tmp_path / "site.yaml", ["model.channels=[4, 4]"]))
    assert len(task.datasets()[1]) > 0 and task.held_out_area
