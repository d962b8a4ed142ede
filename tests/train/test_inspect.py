"""`ocnn inspect`: its figures, its findings, and the configs that it writes."""

import shutil
from collections import Counter

import numpy as np
import pytest
import torch

import ocnn.io
from ocnn.cli import main
from ocnn.octree import Points
from ocnn.train import Classification, Segmentation, find_files, inspect_data, load_config, train
from tests.io.samples import FILES, use_batches_of
from tests.train.support import (
    GROUND,
    NOISE,
    ORIGIN,
    ROOF,
    intensity,
    scene,
    write_arrays,
    write_las,
    write_objects,
    write_table,
)

# A written config must not bring about any of training's warnings.
pytestmark = pytest.mark.filterwarnings("error::UserWarning")

# The written network and batches are meant for a GPU.
QUICK = ["train.epochs=1", "train.samples_per_epoch=2", "train.batch_size=2", "train.device=cpu"]
SMALL = ["model.channels=[4, 4]", "model.stages=1", "model.blocks=1", "train.progress_bar=false"]


def written(root, **options):
    """The config for `root`, once training has accepted it and its files."""
    path = root.parent / f"{root.name}.yaml"
    inspect_data(root, **options).write_config(path)
    config = load_config(path, SMALL)
    {"segmentation": Segmentation, "classification": Classification}[config.task](config).datasets()
    return config


def names(config, split):
    return [
        path.relative_to(config.data.root).as_posix() for path in find_files(config.data, split)
    ]


def write_sites(root, *files):
    for seed, name in enumerate(files):
        write_las(root / name, *scene(seed))
    return root


def findings(root):
    return "\n".join(inspect_data(root).findings)


@pytest.fixture
def root(tmp_path):
    return tmp_path / "data"


def test_the_written_config_trains(scenes, objects, tmp_path):
    for name, root in (("segmentation", scenes), ("classification", objects)):
        path = tmp_path / f"{name}.yaml"
        main(["inspect", str(root), "--config", str(path)])
        task = train(load_config(path, [*QUICK, *SMALL, f"output={tmp_path / name}"]))
        assert task.name == name
        assert list(task.config.data.classes) in (
            ["ground", "building", "class 64"],
            ["pole", "slab"],
        )
        assert "miou" in task.last_scores


def test_a_config_is_never_replaced(scenes, tmp_path):
    path = shutil.copy(scenes / "config.yaml", tmp_path / "mine.yaml")
    with pytest.raises(SystemExit, match=r"mine\.yaml exists"):
        main(["inspect", str(scenes), "--config", str(path)])
    with pytest.raises(FileExistsError, match=r"mine\.yaml"):
        inspect_data(scenes).write_config(path)
    assert path.read_text() == (scenes / "config.yaml").read_text()


def test_the_figures_are_those_of_the_files(scenes):
    inspection = inspect_data(scenes)
    for split, seeds in (("train", [0, 1]), ("val", [2, 3, 4])):
        labels = np.concatenate([scene(seed)[1] for seed in seeds])
        assert inspection.labels[split] == Counter(labels.tolist())
        assert inspection.points[split] == len(labels)
        assert f"{(labels == GROUND).sum():,}  {(labels == GROUND).mean():.1%}" in str(inspection)
    assert inspection.fields["intensity"] == (0, 96)
    xyz = scene(0)[0]
    fourth = np.sort(np.linalg.norm(xyz[:, None] - xyz, axis=2))[:, 4]
    assert inspection.spacing == pytest.approx(np.median(fourth), rel=0.1)


@pytest.mark.parametrize("unit", [0.3048, 0.001])
def test_lengths_follow_the_unit(tmp_path, unit):
    lengths = []
    for scale in (1, unit):
        for seed in range(2):
            xyz, labels = scene(seed, 5000)
            write_arrays(tmp_path / f"in {scale}" / f"{seed}.npz", xyz / scale, label=labels)
        config = written(tmp_path / f"in {scale}")
        found = [config.octree.voxel_size, config.tiles.crop, *config.data.height_windows]
        lengths.append(scale * np.array(found))
    np.testing.assert_allclose(*lengths, rtol=0.35)  # Both are rounded to easy numbers.


def test_voxels_of_a_dense_room_are_coarser_than_its_points(root):
    wall = np.random.default_rng(0).uniform(0, [0.3, 0, 3], (60_000, 3))
    write_arrays(root / "wall.npz", wall, label=wall[:, 2] > 1)
    assert inspect_data(root).spacing < 0.005
    inspect_data(root).write_config(root / "room.yaml")
    assert load_config(root / "room.yaml").octree.voxel_size == 0.01


@pytest.mark.parametrize(
    ("training", "validation", "unused"),
    [
        (["Training/a.laz"], ["Validation/b.laz"], ["test/c.laz", "raw/d.laz"]),
        (["train/test_a.laz"], ["test/b.laz"], []),
        (["east/train/a.laz", "west/train/b.laz"], ["east/val/c.laz"], []),
        (["a.laz", "b.laz"], ["val/c.laz"], []),
        (["train_1.laz", "train_2.laz"], ["val_1.laz"], []),
    ],
)
def test_splits_are_told_from_names(root, training, validation, unused):
    config = written(write_sites(root, *training, *validation, *unused))
    assert (names(config, "train"), names(config, "val")) == (training, validation)


def test_a_flat_folder_gets_a_validation_share(root):
    config = written(write_sites(root, *(f"test_flight_{i}.laz" for i in range(5))))
    assert (len(names(config, "train")), len(names(config, "val"))) == (4, 1)
    assert f"validation: {names(config, 'val')[0]}" in root.with_suffix(".yaml").read_text()


@pytest.mark.parametrize("lake", range(3))
def test_the_only_file_with_a_class_is_trained_on(root, lake):
    for seed in range(3):
        xyz, labels = scene(seed)
        labels[100:200] = 9 if seed == lake else ROOF
        write_las(root / f"{seed}.laz", xyz, labels)
    config = written(root)
    assert config.data.classes["water"] == [9]
    assert f"{lake}.laz" in names(config, "train")
    assert len(names(config, "val")) == 1


def test_sweeps_are_held_out_by_drive(root):
    for seed, name in enumerate(["00/0", "00/1", "08/0", "08/1", "11/0"]):
        xyz, labels = scene(seed)
        drive, number = name.split("/")
        labels = torch.tensor(np.select([labels == GROUND, labels == ROOF], [40, 252], 0))[:, None]
        features = torch.tensor(intensity() / 100).float()[:, None]
        cloud = Points(
            torch.tensor(xyz - ORIGIN).float(), None, features, None if seed > 3 else labels
        )
        ocnn.io.write_points(
            root / drive / "velodyne" / f"{number}.bin", cloud, features=["intensity"]
        )
    data = written(root).data
    assert (data.train, data.val) == (["00"], ["08"])
    assert (data.classes, data.ignore) == ({"road": [40], "car": [252]}, [0])


@pytest.mark.parametrize("field", ["class", "segment20", "klasse"])
def test_labels_are_found_under_any_name(root, field):
    xyz, labels = scene(0)
    write_arrays(
        root / "a.npz", xyz, instance=labels + 1, ring=np.arange(600) % 32, **{field: labels}
    )
    data = written(root).data
    assert (data.label_field, data.fields) == (field, ["intensity"])


def test_columns_without_a_header_are_guessed(root):
    for seed, split in enumerate(["train", "val", "test"]):
        xyz, labels = scene(seed)
        colours = np.random.default_rng(seed).integers(256, size=(3, 600))
        instances = 2 * labels + (xyz[:, 0] > xyz[:, 0].mean())
        columns = [*xyz.T, *colours, *([] if split == "test" else [labels]), instances]
        write_table(root / split / "a.txt", **dict(zip("abcdefgh", columns, strict=False)))
    assert not inspect_data(root).failed
    data = written(root).data
    assert data.columns == ["x", "y", "z", "red", "green", "blue", "label", "column_8"]
    assert data.fields == ["red", "green", "blue"]


def test_files_that_would_stop_a_run_are_left_out(root):
    write_sites(root, "train/a.laz", "train/b.laz", "val/c.laz")
    (root / "train/cut.laz").write_bytes((root / "train/a.laz").read_bytes()[:-300])
    write_las(root / "train/raw.laz", scene(7)[0], np.ones(600, int))
    write_arrays(root / "train/bare.npz", scene(8)[0])
    (root / "val/link.laz").symlink_to(root / "train/a.laz")
    config = written(root)
    assert names(config, "train") + names(config, "val") == [
        "train/a.laz",
        "train/b.laz",
        "val/c.laz",
    ]
    said = findings(root)
    for text in (
        "cut.laz cannot be read",
        "raw.laz: with only",
        "bare.npz: without",
        "link.laz: the",
    ):
        assert text in said


def test_fields_that_would_mislead_are_no_input(root):
    for seed, scale in enumerate([1, 257]):
        xyz, labels = scene(seed)
        colours = np.outer(labels, [1, 2, 3])
        fields = {"intensity": scale * intensity(), "amplitude": intensity(), "colors": colours}
        fields |= {"reflectance": intensity()} if seed else {}
        write_arrays(root / f"{seed}.npz", xyz, label=labels, **fields)
    assert written(root).data.fields == ["amplitude"]
    said = findings(root)
    for text in ("the colours show the labels", "0.npz lacks it", "reaches 24672 in 1.npz"):
        assert text in said


@pytest.mark.parametrize(
    ("change", "finding"),
    [
        (lambda xyz: scene(0)[0], "Both splits have the same points"),
        (lambda xyz: xyz - [100, 0, 0], "val/c.npz: overlaps a training file"),
        (lambda xyz: xyz / 0.3048, "If the units differ"),
        (lambda xyz: np.vstack([[0, 0, 1], xyz[1:]]), "a few points lie far from all others"),
        (lambda xyz: np.vstack([[0, 0, 0], xyz[1:]]), "1 rows have no coordinates"),
        (lambda xyz: np.vstack([[np.nan] * 3, xyz[1:]]), "1 rows have no coordinates"),
        (lambda xyz: (xyz - ORIGIN) / [1e5, 1e5, 1] + [4, 45, 0], "seem to be in degrees"),
        (lambda xyz: xyz, None),
    ],
)
def test_suspicious_coordinates_are_named(root, change, finding):
    for seed, name in enumerate(["train/a", "train/b", "val/c"]):
        xyz, labels = scene(seed)
        xyz = change(xyz + np.array([100, 0, 0])) if seed == 2 else xyz
        write_arrays(root / f"{name}.npz", xyz, label=labels)
    assert finding in findings(root) if finding else not findings(root)


def test_labels_that_cannot_be_learnt_are_ignored(root):
    for seed, split in enumerate(["train", "val"]):
        xyz, labels = scene(seed, 6000)
        labels[100:700] = 9 if seed else 7
        write_las(root / split / "a.laz", xyz, labels)
    data = written(root).data
    assert (data.classes, data.ignore) == ({"ground": [2], "building": [6]}, [7, 9, NOISE])
    assert "Only the validation files have 9" in findings(root)


def test_without_labels_there_is_a_report_but_no_config(root, capsys):
    write_las(root / "a.laz", scene(0)[0], np.ones(600, int))
    with pytest.raises(SystemExit, match="no field has two labels"):
        main(["inspect", str(root), "--config", str(root / "site.yaml")])
    assert "as if none was ever classified" in capsys.readouterr().out
    assert not (root / "site.yaml").exists()


@pytest.mark.parametrize("layout", ["{name}/{split}", "{split}/{name}"])
@pytest.mark.parametrize(
    "classes", [("bus", "train"), ("007", "no"), ("a: #b\nc", "Bäume, [alt]"), ("${x}", "???")]
)
def test_folders_name_the_classes(tmp_path, layout, classes):
    root = write_objects(tmp_path / "${here} #1", layout, classes)
    data = written(root).data
    assert (list(data.classes), data.root) == (sorted(classes), str(root))
    assert (data.train, data.val) == (["train"], ["val"])


def test_meshes_in_flat_folders_are_sampled_and_split(root):
    for name in ("a/1", "a/2", "b/1", "b/2"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / f"{name}.off").write_bytes(FILES["mesh.off"])
    config = written(root)
    training, validation = Classification(config).datasets()
    assert (len(training), len(validation)) == (2, 2)
    assert validation[0][0].npt == config.data.mesh_samples > 1000


def test_a_large_file_is_measured_in_patches_to_the_same_config(root, monkeypatch):
    places = [(16 * x, 16 * y, 0) for x in range(6) for y in range(6)]
    xyz = np.concatenate([scene(i)[0] + place for i, place in enumerate(places)])
    write_las(root / "a.laz", xyz, np.concatenate([scene(i)[1] for i in range(36)]))
    whole, config = inspect_data(root), written(root)
    root.with_suffix(".yaml").unlink()
    use_batches_of(monkeypatch, 3000)
    monkeypatch.setattr("ocnn.train._inspection.summary.WHOLE_ROWS", 5000)
    monkeypatch.setattr("ocnn.train._inspection.summary._SAMPLED_ROWS", 2000)
    monkeypatch.setattr("ocnn.train._inspection.cloud._PATCH_POINTS", 4000)
    parts = inspect_data(root)
    assert (parts.labels, parts.fields, parts.points) == (whole.labels, whole.fields, whole.points)
    assert parts.spacing == pytest.approx(whole.spacing, rel=0.05)
    assert (parts.findings, written(root).octree) == (whole.findings, config.octree)


@pytest.mark.parametrize(
    ("numbering", "expected"),
    [("by place", True), ("scattered", False), ("a few of a long list", False)],
)
def test_instance_numbers_are_told_from_classes(root, numbering, expected):
    xyz, _ = scene(0, 3000)
    places = (xyz[:, :2] - ORIGIN[:2]) // 3.3 @ [5, 1]
    labels = {"by place": places, "scattered": np.arange(3000) % 25}.get(numbering, 7 * places)
    write_arrays(root / "a.npz", xyz, label=labels.astype(int))
    assert ("instance numbers" in findings(root)) == expected


def test_files_that_are_almost_unlabelled_are_named(root):
    xyz, labels = scene(0, 3000)
    write_las(root / "full.laz", xyz, labels)
    write_las(root / "bare.laz", xyz + 99, np.where(np.arange(3000) < 60, labels, 1))
    assert "bare.laz: almost unlabelled, as at most 2.0%" in findings(root)
    assert "If 1 there means" in findings(root)
