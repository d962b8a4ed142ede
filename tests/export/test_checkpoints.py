"""`ocnn export`, against `ocnn predict`, and the samples of the manual."""

import json
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch

import ocnn.cli
from ocnn.octree import Points
from tests.export.support import assert_portable, every_model, open_file, run, scene
from tests.release.support import RELEASES
from tests.test_docs import blocks
from tests.tolerances import assert_close

train = pytest.importorskip("ocnn.train", exc_type=ImportError)
support = pytest.importorskip("tests.train.support")
laspy = pytest.importorskip("laspy")


def metadata_of(session):
    entries = session.get_modelmeta().custom_metadata_map
    return {key: json.loads(value) for key, value in entries.items()}


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """A folder with the runs of the first release, whose checkpoints are of version 1."""
    folder = tmp_path_factory.mktemp("released")
    with zipfile.ZipFile(RELEASES[0] / "runs.zip") as archive:
        archive.extractall(folder)
    ocnn.cli.main(["export", str(folder / "segmentation" / "run"), "-o", str(folder / "site.onnx")])
    return folder


def test_the_metadata_names_the_classes_fields_and_limits(released):
    assert metadata_of(open_file(released / "site.onnx")) == {
        "format_version": 1,
        "task": "segmentation",
        "classes": ["ground", "roof"],
        "labels": [2, 6],
        "class_labels": [[2], [6, 7]],
        "fields": ["intensity"],
        "unit": None,
        "white": None,
        "intensity": None,
        "max_extent": 32,
        "tile_size": 10,
        "tile_origin": pytest.approx(0, abs=1e-3),
        "tile_margin": 3,
        "max_points": 1_000_000,
    }


def test_the_file_names_no_other_domain_and_no_path(released):
    assert_portable(released / "site.onnx")


def test_the_manuals_sample_gives_the_labels_of_predict_without_torch(released):
    checkpoint = released / "segmentation" / "run" / "last.ckpt"
    sample = blocks("onnx.md", "python")[0][1]
    script = f"import sys; sys.modules.update(torch=None, ocnn=None)\n{sample}"
    xyz, labels = support.scene(3, 2000)
    one_tile = (xyz[:, :2] - support.ORIGIN[:2] < 9.9).all(1)
    wide = np.concatenate([xyz, xyz + np.array([16, 0, 0]), xyz + np.array([32, 0, 0])])
    tall = np.concatenate([wide, xyz[:300] + np.array([0, 0, 28]), xyz[:1] + np.array([0, 0, 90])])
    for cloud in [(xyz[one_tile], labels[one_tile]), (tall, np.resize(labels, len(tall)))]:
        source = support.write_las(released / "north.laz", *cloud)
        subprocess.run([sys.executable, "-c", script], cwd=released, check=True)
        report = train.predict(checkpoint, source, released / "out", device="cpu", preview=False)
        got, want = (
            np.array(laspy.read(path).classification)
            for path in (released / "north_labelled.laz", report.written[source])
        )
        assert set(want) == {2, 6, 64}
        assert (got == want).all()


def test_a_slab_has_the_heights_of_its_whole_column(released):
    task = train.load_task(released / "segmentation" / "run" / "last.ckpt", "cpu")
    cloud = Points(torch.rand(900, 3).double() * 9, features=torch.rand(900, 1) * 97)
    cloud.points[800:, 2] += 50
    session, task.allow_unlike = open_file(released / "site.onnx"), True
    feed = {"points": cloud.points.numpy(), "features": cloud.features.numpy()}
    (upper,), (none,) = (
        session.run(None, feed | {"slab": np.array(z)}) for z in ([40.0, 70], [20.0, 30])
    )
    assert np.isnan(upper[:800]).all() and np.isnan(none).all()
    assert_close(torch.from_numpy(upper[800:]), task.probabilities(cloud)[800:])


def test_a_released_segmenter_agrees_on_levels_of_several_blocks_of_rows(released):
    task = train.load_task(released / "segmentation" / "run" / "last.ckpt", "cpu")
    cloud = Points(torch.rand(12_000, 3).double() * 31, features=torch.rand(12_000, 1) * 97)
    cloud.features[::50] = -1e9
    task.config.tiles.size, task.config.tiles.margin = None, 0
    task.allow_unlike = True
    want = task.probabilities(cloud)
    assert_close(run(open_file(released / "site.onnx"), cloud), want)


def test_a_cloud_wider_than_the_cube_is_an_error_that_says_so(released):
    session = open_file(released / "site.onnx")
    cloud = Points(torch.tensor([[0, 0, 0], [32, 1, 1.0]]).double(), features=torch.ones(2, 1))
    assert run(session, cloud).sum(1).tolist() == pytest.approx([1, 1])
    cloud.points[1, 2] = 32.01
    with pytest.raises(Exception, match="more than 32 wide or high: cut it into tiles"):
        run(session, cloud)


def test_a_checkpoint_is_never_overwritten(released):
    checkpoint = released / "segmentation" / "run" / "last.ckpt"
    (released / "link.onnx").hardlink_to(checkpoint)
    for output in (checkpoint, released / "link.onnx", released):
        with pytest.raises(SystemExit, match=r"Name a file, such as model\.onnx"):
            ocnn.cli.main(["export", str(checkpoint), "-o", str(output)])


def test_a_classifier_of_today_agrees_with_predict(tmp_path):
    """With normals, heights that skip low outliers, no-data values, and no voxel size."""
    for index, name in enumerate(["a/train/0", "a/train/1", "b/train/0", "b/train/1"]):
        cloud = scene(300, 5 + 3 * index, seed=index)
        fields = {"normals": cloud.normals.numpy(), "intensity": cloud.features[:, 0].numpy()}
        support.write_arrays(tmp_path / f"{name}.npz", cloud.points.numpy(), **fields)
    (tmp_path / "config.yaml").write_text(support.CLASSIFICATION)
    overrides = (
        *("data.val=[]", "data.fields=[intensity]", "data.height_windows=[3]", "model.name=lenet"),
        *("model.stages=1", "octree.features=NDF", "octree.orient_normals=z", "train.epochs=1"),
    )
    train.train(support.configure(tmp_path, tmp_path / "run", *overrides))
    train.export(tmp_path / "run" / "last.ckpt", tmp_path / "model.onnx")
    task, session = (
        train.load_task(tmp_path / "run/last.ckpt", "cpu"),
        open_file(tmp_path / "model.onnx"),
    )
    assert metadata_of(session)["max_extent"] is None
    assert_portable(tmp_path / "model.onnx")

    for count in (1, 7, 3000):
        cloud = scene(count, 9, seed=count)
        cloud.features = cloud.features[:, :1].clone()
        cloud.points[3::1000, 2] -= 5
        cloud.features[5::10] = -9999
        task.allow_unlike = True
        want = task.predict(cloud)
        assert_close(run(session, cloud).log(), want.log()[None], ("layers", torch.float32))
    cloud.points[:] = torch.nan
    assert run(session, cloud).isnan().tolist() == [[True, True]]


@every_model
def test_a_released_classifier_agrees_with_predict(released):
    checkpoint, cloud = released / "classification" / "run" / "last.ckpt", scene(500, 5)
    train.export(checkpoint, released / "objects.onnx")
    want = train.load_task(checkpoint, "cpu").predict(Points(cloud.points))
    assert_close(run(open_file(released / "objects.onnx"), cloud), want[None])


def test_the_manuals_own_model_exports(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(blocks("onnx.md", "python")[1][1], names)
    model, cloud = names["model"].eval(), scene(2000, 5)
    octree = ocnn.octree.Octree.from_points(cloud, voxel_size=0.5, depth=4)
    want = model(octree.get_input_feature("L", True), octree, 4)[octree.leaf_of_point].softmax(1)
    assert_close(run(open_file("net.onnx"), cloud), want)
    assert_portable(tmp_path / "net.onnx")
