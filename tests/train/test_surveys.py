"""A point's label does not depend on how a survey was cut, ordered or read."""

import shutil
import tracemalloc

import laspy
import numpy as np
import pyproj
import pytest
import torch

from ocnn.io import open_points, read_fields, write_labels
from ocnn.train import Segmentation, evaluate, load_task, predict, train
from ocnn.train._data import FileReader, Grid, scales
from ocnn.train._prediction.team import Team
from ocnn.train._survey import Neighbours
from tests.io.samples import use_batches_of
from tests.test_atomic import full_disk
from tests.train.support import ONE_STEP, ORIGIN, ROOF, configure, scene, write_las, write_table

PLACES = [(0, 0, 0), (16, 0, 0), (0, 16, 0), (16, 16, 0)]
XYZ = np.concatenate([scene(i)[0] + place for i, place in enumerate(PLACES)]).round(2)
LABELS = np.concatenate([scene(i)[1] for i in range(4)])
INTENSITY = np.arange(len(XYZ)) % 97
X, Y = (XYZ - ORIGIN)[:, :2].T
CUTS = {
    "in four": (X >= 13) + 2 * (Y >= 21),
    "along a diagonal": 1 * (X > Y),
    "around a corner": 1 * ((X > 15) & (Y > 15)),
    "into crumbs": (X // 7 * 9 + Y // 7).astype(int),
}


def write(path, rows=slice(None), shift=0, **options):
    return write_las(path, XYZ[rows] + shift, LABELS[rows], intensity=INTENSITY[rows], **options)


def write_cut(folder, cut):
    return {write(folder / f"{part}.laz", cut == part): cut == part for part in np.unique(cut)}


def confidences(checkpoint, files, output, **options):
    """For each file, its labels with the probability of each as a fraction."""
    report = predict(checkpoint, files, output, confidence=True, preview=False, **options)
    assert not report.failed
    copies = {source: read_fields(copy) for source, copy in report.written.items()}
    return {s: c["classification"] + np.nan_to_num(c["confidence"]) / 2 for s, c in copies.items()}


@pytest.fixture(scope="module")
def merged(segmenter, tmp_path_factory):
    folder = tmp_path_factory.mktemp("merged")
    (found,) = confidences(segmenter.config.output, write(folder / "in/a.laz"), folder).values()
    return found


def use_small_batches(monkeypatch, rows):
    use_batches_of(monkeypatch, rows)
    monkeypatch.setattr("ocnn.train._data.reading._BATCH_ROWS", rows)
    monkeypatch.setattr("ocnn.train._survey.tiled._SAMPLED_ROWS", 1000)
    monkeypatch.setattr("ocnn.train._survey.buckets.Buckets.__init__.__defaults__", (0,))


@pytest.mark.parametrize("cut", CUTS)
def test_the_parts_of_a_file_get_the_labels_of_the_whole(checkpoint, merged, tmp_path, cut):
    parts = write_cut(tmp_path / "in", CUTS[cut])
    found = confidences(checkpoint, tmp_path / "in", tmp_path / "out", allow_unlike=True)
    for path, rows in parts.items():
        np.testing.assert_allclose(found[path], merged[rows], atol=1e-5)


def test_without_neighbours_they_do_not(checkpoint, merged, tmp_path):
    parts = write_cut(tmp_path / "in", CUTS["in four"])
    found = confidences(checkpoint, tmp_path / "in", tmp_path / "out", neighbours=False)
    assert all(abs(found[path] - merged[rows]).max() > 1e-3 for path, rows in parts.items())


def test_a_file_is_read_once_and_a_shared_tile_labelled_once(checkpoint, tmp_path, monkeypatch):
    calls = []
    for owner, name in (FileReader, "batches"), (Segmentation, "forward"):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, n=name, f=real: calls.append(n) or f(*a))
    parts = write_cut(tmp_path / "in", CUTS["into crumbs"])
    predict(checkpoint, tmp_path / "in", tmp_path / "out", preview=False, allow_unlike=True)
    assert (calls.count("batches"), calls.count("forward")) == (len(parts), 16)


@pytest.mark.parametrize("suffix", [".laz", ".ply"])
def test_neither_order_nor_batches_matter(checkpoint, merged, tmp_path, monkeypatch, suffix):
    order = np.random.default_rng(0).permutation(len(XYZ))
    source = write(tmp_path / "a.laz", order)
    source = write_labels(source, tmp_path / f"in/a{suffix}", LABELS[order], "classification")
    whole = predict(checkpoint, write(tmp_path / "in/b.laz"), tmp_path / "whole", preview=False)
    use_small_batches(monkeypatch, 170)
    found = confidences(checkpoint, source, tmp_path / "out", format="laz")
    np.testing.assert_allclose(found[source], merged[order], atol=1e-5)
    assert (
        evaluate(checkpoint, source, tmp_path, label_field="classification").scores == whole.scores
    )


def test_a_tile_too_full_for_memory_is_labelled_in_shares(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr("ocnn.train._survey.survey._WINDOW_ROWS", 300)
    sizes, real = [], Segmentation.predict_with_confidence
    monkeypatch.setattr(
        Segmentation, "predict_with_confidence", lambda *a: sizes.append(a[1].npt) or real(*a)
    )
    parts = write_cut(tmp_path / "in", CUTS["along a diagonal"])
    whole = write(tmp_path / "whole/a.laz")
    expected = confidences(checkpoint, whole, tmp_path / "one", max_points=250)[whole]
    found = confidences(checkpoint, tmp_path / "in", tmp_path / "out", max_points=250)
    for path, rows in parts.items():
        np.testing.assert_allclose(found[path], expected[rows], atol=1e-5)
    assert max(sizes) < 350


def test_memory_follows_the_batch_and_not_the_file(checkpoint, tmp_path, monkeypatch):
    def nothing(task, cloud, votes):
        return cloud.points[:, 0].long() * 0, cloud.points[:, 0].float()

    monkeypatch.setattr(Segmentation, "predict_with_confidence", nothing)
    xyz = np.random.default_rng(0).uniform(0, [100, 100, 1], (200_000, 3)) + ORIGIN
    source = write_las(tmp_path / "in/a.las", xyz, np.full(len(xyz), ROOF))
    predict(checkpoint, write(tmp_path / "in/first.laz"), tmp_path / "out", preview=False)
    use_small_batches(monkeypatch, 2000)
    monkeypatch.setattr("ocnn.train._survey.tiled._PATCH_ROWS", 2000)
    tracemalloc.start()
    report = predict(checkpoint, source, tmp_path / "out", preview=False, allow_unlike=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert report.written and peak < 24 * len(xyz)  # Its coordinates alone take that much.


WEST, EAST = X < 16, X >= 16
UTM = {zone: pyproj.CRS(32600 + zone) for zone in (15, 16)}
LAYOUTS = {
    "tiles": ({"a": (WEST,), "b": (EAST,)}, "b"),
    "far apart": ({"a": (WEST,), "b": (EAST, [90, 0, 0])}, ""),
    "strips": ({"a": (X < 20,), "b": (X > 12,)}, ""),
    "slanted strips": ({"a": (X < Y + 8,), "b": (X > Y - 8,)}, ""),
    "tiles with buffers": ({"a": (X < 17,), "b": (X > 15,)}, ""),
    "an epoch of its own": ({"a": (WEST,), "b": (WEST,), "c": (EAST,)}, "c"),
    "epochs of its neighbour": ({"a": (WEST,), "b": (EAST,), "c": (EAST,)}, ""),
    "epochs in folders": ({"a": (WEST,), "b": (EAST,), "new/c": (WEST,), "new/d": (EAST,)}, "b"),
}


def lenders(config, paths):
    return "".join(path.stem for path in Neighbours(paths, config, 1.0).lenders(paths[0]))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_only_files_that_adjoin_lend(segmenter, tmp_path, layout):
    files, expected = LAYOUTS[layout]
    paths = [write(tmp_path / f"{name}.laz", *arguments) for name, arguments in files.items()]
    assert lenders(segmenter.config, paths) == expected


@pytest.mark.parametrize(
    ("system", "expected"),
    [(UTM[15].to_wkt(), "b"), (UTM[16].to_wkt("WKT1_GDAL"), ""), ("", "")],
    ids=["in other words", "another", "none"],
)
def test_and_only_within_one_coordinate_system(segmenter, tmp_path, system, expected):
    first = write(tmp_path / "a.laz", WEST, wkt=UTM[15].to_wkt("WKT1_GDAL"))
    assert (
        lenders(segmenter.config, [first, write(tmp_path / "b.laz", EAST, wkt=system)]) == expected
    )


def test_in_web_mercator_a_lender_is_stretched_as_its_borrower_is(checkpoint, tmp_path):
    # The rounded stretch takes a step at this northing, which runs between the two files.
    step = scales._EARTH_RADIUS * np.arccosh(np.exp(40.5 * scales._STRETCH_STEP))
    place = {"shift": [0, round(step - ORIGIN[1] - 21), 0], "wkt": pyproj.CRS(3857).to_wkt()}
    south, north, whole = (
        write(tmp_path / f"{name}.laz", rows, **place)
        for name, rows in {"south": Y < 21, "north": Y >= 21, "whole": Y < 99}.items()
    )
    stretches = [scales._stretch(open_points(path)) for path in (whole, south, north)]
    assert stretches[0] == stretches[1] != stretches[2]
    options = {"model_unit": "metre"}
    expected = confidences(checkpoint, whole, tmp_path / "one", **options)[whole]
    found = confidences(checkpoint, [south, north], tmp_path / "two", **options)[south]
    np.testing.assert_allclose(found, expected[Y < 21], atol=1e-5)


def test_a_stack_of_sweeps_lends_nothing(segmenter, tmp_path):
    sweeps = [tmp_path / f"{i}.npy" for i in range(40)]
    for i, path in enumerate(sweeps):
        np.save(path, XYZ[i::400])  # So sparse that no two seem to cover the same ground.
    assert lenders(segmenter.config, sweeps) == ""


def restate_bounds(path, like):
    content = path.read_bytes()
    path.write_bytes(content[:179] + like.read_bytes()[179:227] + content[227:])


def test_stale_headers_neither_part_neighbours_nor_mix_epochs(segmenter, checkpoint, tmp_path):
    whole, west, east = (
        write(tmp_path / f"{n}.laz", r) for n, r in {"w": X < 99, "a": WEST, "b": EAST}.items()
    )
    epoch = write(tmp_path / "c.laz", WEST)
    restate_bounds(epoch, east)
    alone = confidences(checkpoint, west, tmp_path / "alone")
    with pytest.warns(UserWarning, match="far outside the bounds in its header"):
        found = confidences(checkpoint, [west, epoch], tmp_path / "out")
    assert (found[west] == alone[west]).all()
    for path in (west, east):
        restate_bounds(path, whole)
    assert lenders(segmenter.config, [west, east]) == "b"


def test_a_stale_header_is_found_in_a_lender_that_borrows_nothing(segmenter, checkpoint, tmp_path):
    grid = Grid.of(segmenter.config)
    line = grid.origin + grid.size * (grid.tile_at(XYZ[:1, :2])[0, 0] + 1)
    is_west = grid.size / 2 > X
    shift = np.array([line - 2 * grid.margin - XYZ[is_west, 0].max(), 0, 0]).round(2)
    west, epoch = (write(tmp_path / f"{name}.laz", is_west, shift) for name in "ab")
    beyond = np.array([line + grid.margin / 2 - XYZ[:, 0].min(), 0, 0]).round(2)
    restate_bounds(epoch, write(tmp_path / "east.laz", shift=beyond))
    neighbours = Neighbours([west, epoch], segmenter.config, 1.0)
    assert (neighbours.lenders(west), neighbours.lenders(epoch)) == ([epoch], [])
    alone = confidences(checkpoint, west, tmp_path / "alone", allow_unlike=True)
    with pytest.warns(UserWarning, match="far outside the bounds in its header"):
        found = confidences(checkpoint, [west, epoch], tmp_path / "out", allow_unlike=True)
    assert (found[west] == alone[west]).all()


def test_a_resumed_job_borrows_from_finished_files_and_follows_their_changes(
    checkpoint, tmp_path, device
):
    first, second = write_cut(tmp_path / "in", CUTS["along a diagonal"])
    job = checkpoint, tmp_path / "in", tmp_path / "out"
    options = {"resume": True, "preview": False, "confidence": True}
    options |= {"device": str(device), "deterministic": True}
    expected = predict(*job, **options).written[second].read_bytes()
    assert not torch.are_deterministic_algorithms_enabled()
    (tmp_path / "out" / second.name).unlink()
    report = predict(*job, **options)
    assert (report.skipped, report.written[second].read_bytes()) == ((first,), expected)
    write(first, (X <= Y) & (X > 1))
    assert predict(*job, **options).skipped == ()


def test_processes_take_files_that_lie_together(segmenter, tmp_path, monkeypatch):
    paths = [*write_cut(tmp_path, CUTS["into crumbs"])][::-1]
    runs = Neighbours(paths, segmenter.config, 1.0).runs(paths, 2)
    monkeypatch.setattr(Team, "gather", lambda team, sizes: [[5, 4]])
    west, east = ([int(path.stem) // 9 for path in Team(r, 2).share(runs)] for r in range(2))
    assert len(west + east) == len(paths) and max(west) == 2 and min(east) >= 1


def test_validation_scores_adjoining_files_as_evaluate_does(scenes, tmp_path):
    shutil.copytree(scenes / "train", tmp_path / "train")
    write_cut(tmp_path / "val", CUTS["in four"])
    task = train(configure(scenes, tmp_path / "run", f"data.root={tmp_path}", *ONE_STEP))
    assert evaluate(tmp_path / "run").scores == task.last_scores
    assert evaluate(tmp_path / "run", write(tmp_path / "whole.laz")).scores == task.last_scores


def test_a_bird_changes_no_other_label_and_is_not_on_the_ground(checkpoint, monkeypatch, tmp_path):
    task, heights = load_task(checkpoint), []
    cloud = task.read_points(write(tmp_path / "a.laz"))
    expected = task.predict(cloud)
    cloud = cloud[[*range(cloud.npt), 0]]
    cloud.points[-1, 2] += 300
    task.register_forward_pre_hook(lambda _, batch: heights.append(batch[0].features[:, -1]))
    assert (task.predict(cloud)[:-1] == expected).all()
    (bird,) = {round(float(found), 1) for found in heights if len(found) == 1}
    assert bird == round(np.log1p(300 / 0.4), 1)


def test_damage_in_the_middle_fails_that_file_alone_and_leaves_nothing(checkpoint, tmp_path):
    rows = np.arange(120_000) % len(XYZ)
    bad, good = write(tmp_path / "in/a.laz", rows), write(tmp_path / "in/b.laz", shift=[32, 0, 0])
    content = bad.read_bytes()
    at = laspy.read(bad).header.offset_to_point_data + int(0.45 * len(content))
    bad.write_bytes(content[:at] + bytes(500) + content[at + 500 :])
    report = predict(checkpoint, tmp_path / "in", tmp_path / "out", preview=False)
    assert list(report.written) == [good] and "cannot be decoded" in report.failed[bad]
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == [".ocnn", "b.laz"]


def test_labels_that_turn_bad_in_a_late_batch_are_passed_over(checkpoint, tmp_path, monkeypatch):
    use_small_batches(monkeypatch, 500)
    labels = np.r_[LABELS[:-1], 0.5]
    source = write_table(tmp_path / "a.txt", "x y z intensity label", a=XYZ, b=INTENSITY, c=labels)
    with pytest.warns(UserWarning, match="has 0.5 in 'label'.*not scored"):
        report = predict(checkpoint, source, tmp_path / "out", preview=False)
    assert report.written and not report.scores


def test_a_full_scratch_disk_is_named_and_left_empty(checkpoint, tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    use_small_batches(monkeypatch, 500)
    source = write(tmp_path / "in/a.laz")
    with full_disk(50_000):
        report = predict(checkpoint, source, tmp_path / "out")
    assert f"scratch folder {scratch} is full" in report.failed[source]
    assert "set TMPDIR" in report.failed[source]
    assert not [*scratch.iterdir(), *(tmp_path / "out").iterdir()]
