"""Lengths, colours and intensities mean the same to a model, whichever file they come from."""

import numpy as np
import pytest
import torch

from ocnn.io import read_fields
from ocnn.train import Segmentation, evaluate, inspect_data, load_config, load_task, predict, train
from tests.io.test_e57 import cartesian, colours, limits, write_e57
from tests.train.support import (
    ONE_STEP,
    ORIGIN,
    SEGMENTATION,
    configure,
    intensity,
    scene,
    write_arrays,
    write_las,
    write_table,
)

pyproj = pytest.importorskip("pyproj", reason="needs the io extra")
FOOT = 0.3048
METRES, FEET, HEIGHTS_IN_FEET = (
    pyproj.CRS(code).to_wkt("WKT1_GDAL") for code in ("EPSG:26915", "EPSG:2222", "EPSG:26915+8228")
)
# In feet, the coordinates lie on the grid of the LAS files. A second one would round them anew.
IN_FEET = ((scene(3)[0] - ORIGIN) / FOOT).round(2)
LABELS = scene(3)[1]


def in_metres(path):
    return write_arrays(path, IN_FEET * FOOT, label=LABELS)


def confidence(checkpoint, source, out, **options):
    report = predict(checkpoint, source, out, preview=False, confidence=True, **options)
    assert not report.failed, report.failed
    return read_fields(report.written[source])["confidence"][:-5]


@pytest.fixture(scope="module")
def metric(scenes, tmp_path_factory):
    """A run whose files declare metres."""
    root = tmp_path_factory.mktemp("metric")
    write_las(root / "train" / "a.laz", *scene(0), wkt=METRES)
    settings = f"data.root={root}", "data.val=[]", "train.epochs=1", "train.samples_per_epoch=12"
    return train(configure(scenes, root / "run", *settings)).config.output


@pytest.mark.parametrize("kind", ["feet", "header", "option", "wrong declaration"])
def test_a_file_in_feet_gets_the_result_of_one_in_metres(metric, tmp_path, kind):
    options = {}
    if kind == "header":
        names = "x(m) y(m) z(ft) intensity"
        source = write_table(
            tmp_path / "in" / "a.txt", names, a=IN_FEET * [FOOT, FOOT, 1], b=intensity()
        )
    elif kind == "option":
        source = write_arrays(tmp_path / "in" / "a.npz", IN_FEET * [1, 1, FOOT])
        options = {"file_unit": "ft,m"}
    else:
        wkt = FEET if kind == "feet" else pyproj.CRS(4326).to_wkt()
        source = write_las(tmp_path / "in" / "a.laz", IN_FEET + ORIGIN, LABELS, wkt=wkt)
        options = {} if kind == "feet" else {"file_unit": "foot"}
    expected = confidence(metric, in_metres(tmp_path / "in" / "b.npz"), tmp_path / "out")
    np.testing.assert_allclose(
        confidence(metric, source, tmp_path / "out", **options), expected, atol=1e-4
    )
    assert np.array_equal(
        read_fields(tmp_path / "out" / source.name)["z"], read_fields(source)["z"]
    )


def test_a_task_reads_a_file_in_its_own_unit(metric, tmp_path):
    task = load_task(metric)
    source = write_las(tmp_path / "a.laz", IN_FEET + ORIGIN, LABELS, wkt=HEIGHTS_IN_FEET)
    expected = (IN_FEET + ORIGIN) * [1, 1, FOOT]
    np.testing.assert_allclose(task.read_points(source).points, expected, rtol=0, atol=1e-6)


def test_the_stretch_of_web_mercator_is_undone(metric, tmp_path):
    source = write_las(tmp_path / "a.laz", *scene(3), wkt=pyproj.CRS(3857).to_wkt("WKT1_GDAL"))
    ends = pyproj.Transformer.from_crs(3857, 4326, always_xy=True).transform(*scene(3)[0][:2, :2].T)
    on_the_ground = pyproj.Geod(ellps="WGS84").line_length(*ends)
    first, second = load_task(metric).read_points(source).points[:2, :2]
    assert float((first - second).norm()) == pytest.approx(on_the_ground, rel=0.005)


@pytest.mark.parametrize(("code", "cause"), [(4326, "degrees"), (4978, "geocentric")])
def test_other_coordinates_fail_prediction_and_training(scenes, metric, tmp_path, code, cause):
    source = write_las(tmp_path / "in" / "a.laz", *scene(3), wkt=pyproj.CRS(code).to_wkt())
    assert cause in predict(metric, source, tmp_path / "out").failed[source]
    with pytest.raises(ValueError, match=cause):
        train(configure(scenes, tmp_path / "run", f"data.train=['{source}']"))
    with pytest.raises(ValueError, match=cause):
        inspect_data(source).write_config(tmp_path / "site.yaml")
    inspect_data(source, file_unit="m").write_config(tmp_path / "site.yaml")
    assert Segmentation(load_config(tmp_path / "site.yaml")).datasets()[0]


def test_feet_are_not_guessed_at_for_a_model_that_records_no_unit(checkpoint, metric, tmp_path):
    source, out = (
        write_las(tmp_path / "in" / "a.laz", IN_FEET + ORIGIN, LABELS, wkt=FEET),
        tmp_path / "out",
    )
    assert "--model-unit metre" in predict(checkpoint, source, out).failed[source]
    expected = confidence(checkpoint, in_metres(tmp_path / "in" / "b.npz"), out)
    np.testing.assert_allclose(
        confidence(checkpoint, source, out, model_unit="m"), expected, atol=1e-4
    )
    with pytest.raises(ValueError, match="has learnt the unit metre"):
        predict(metric, source, out, model_unit="foot")


@pytest.mark.parametrize(
    ("systems", "override", "unit"),
    [
        ([FEET, FEET], "data.unit=", FOOT),
        ([FEET, METRES], "data.unit=", 1),
        ([FEET], "data.unit=m", 1),
    ],
)
def test_both_splits_are_brought_to_one_unit(scenes, tmp_path, systems, override, unit):
    for name, wkt in [*((f"train/{i}", wkt) for i, wkt in enumerate(systems)), ("val/a", METRES)]:
        xyz = IN_FEET * (1 if wkt == FEET else FOOT) + ORIGIN
        write_las(tmp_path / f"{name}.laz", xyz, LABELS, wkt=wkt)
    task = Segmentation(configure(scenes, "unused", f"data.root={tmp_path}", override))
    crops, val = task.datasets()
    assert task.scales.unit == unit
    for cloud in [*(specimen.sample for specimen in crops.specimens()), val[0]]:
        extent = np.ptp(cloud.points.numpy(), axis=0)
        np.testing.assert_allclose(extent, np.ptp(IN_FEET, axis=0) * FOOT / unit, rtol=0.005)


def test_fine_tuning_with_the_same_lengths_keeps_their_unit(scenes, metric, tmp_path):
    write_las(tmp_path / "train" / "a.laz", IN_FEET + ORIGIN, LABELS, wkt=FEET)
    settings = f"data.root={tmp_path}", "data.val=[]", f"train.init={metric}", *ONE_STEP
    assert train(configure(scenes, tmp_path / "run", *settings)).scales.unit == 1


def test_inspect_measures_all_files_in_one_unit_and_without_records_of_zeros(tmp_path):
    configs = []
    for folder in (tmp_path / "clean", tmp_path / "mixed"):
        write_las(folder / "a.laz", *scene(0), wkt=METRES)
        xyz, labels = IN_FEET * FOOT + ORIGIN + 100, LABELS
        if folder.name == "mixed":
            xyz, labels = np.r_[xyz / FOOT, np.zeros((900, 3))], np.r_[labels, [0] * 900]
        names = f"x({'ft' if folder.name == 'mixed' else 'm'}) y z label"
        write_table(folder / "b.txt", names, a=xyz, b=labels)
        inspect_data(folder).write_config(folder / "site.yaml")
        configs.append(load_config(folder / "site.yaml"))
    clean, mixed = ((config.data.unit, config.octree, config.tiles) for config in configs)
    assert clean == mixed and clean[0] == "metre"


def test_records_of_zeros_are_not_labelled(checkpoint, tmp_path):
    xyz, out = scene(3)[0], tmp_path / "out"
    expected = confidence(checkpoint, write_arrays(tmp_path / "in" / "a.npz", xyz), out)
    raw = write_arrays(tmp_path / "in" / "b.npz", np.r_[xyz, np.zeros((55, 3))])
    got = confidence(checkpoint, raw, out)
    assert np.array_equal(got[:595], expected) and np.isnan(got[600:]).all()


def coloured(folder):
    """The same points, colours and intensities in three formats."""
    xyz, labels = scene(3)
    xyz, red = xyz.round(2), (np.arange(600) % 90 + 20 * labels).astype("u1")
    counts = (600 * intensity()).astype("u2")
    rgb = dict.fromkeys(["red", "green", "blue"], 257 * red.astype("u2"))
    tile = write_las(folder / "a.laz", xyz, labels, intensity=counts, **rgb)
    fields = cartesian(xyz) | colours(red) | {"intensity": counts / 65535, "las:label": labels}
    scan = {"points": fields, "intensityLimits": limits(["intensity"], 0.0, 1.0)}
    arrays = write_arrays(folder / "c.npz", xyz, intensity=counts, red=red / 255, label=labels)
    return tile, write_e57(folder / "b.e57", scan), arrays


@pytest.mark.parametrize(("first", "scales"), [(0, (65535, (0, 65535))), (1, (255, (0, 1)))])
def test_colours_and_intensities_mean_the_same_in_every_format(tmp_path, first, scales):
    files = coloured(tmp_path / "in")
    (tmp_path / "site.yaml").write_text(SEGMENTATION)
    names = [files[first].name, files[1 - first].name]
    settings = f"data.root={tmp_path / 'in'}", f"data.train={names}", "data.val=[]", *ONE_STEP
    settings += "data.fields=[red, intensity]", f"output={tmp_path / 'run'}"
    task = train(load_config(tmp_path / "site.yaml", settings))
    assert load_task(tmp_path / "run").scales[1:] == scales
    tile, scan, arrays = (task.read_points(path).features for path in files)
    torch.testing.assert_close(scan, tile)
    torch.testing.assert_close(arrays[:, 0], tile[:, 0])
    first_scores, second_scores = evaluate(tmp_path / "run", files[:2]).files.values()
    assert first_scores == second_scores


def test_saturation_that_training_has_seen_is_labelled_as_what_it_was(scenes, tmp_path):
    def road(path, seed, share):
        random = np.random.default_rng(seed)
        labels = np.where(random.random(900) < share, 6, 2)
        values = np.where(labels == 6, 65535, random.integers(100, 360, 900))
        return write_las(
            path, random.uniform(0, [30, 30, 0.1], (900, 3)) + ORIGIN, labels, intensity=values
        )

    road(tmp_path / "train" / "a.laz", 0, 0.15)
    settings = (
        "octree={depth: 8, voxel_size: 0.2, features: F}",
        "data.height_windows=[]",
        "data.val=[]",
    )
    train(configure(scenes, tmp_path / "run", f"data.root={tmp_path}", *settings))
    assert evaluate(tmp_path / "run", [road(tmp_path / "b.laz", 1, 0.3)]).scores["miou"] > 90
