"""The user's files survive a full disk, an interruption and a second run into the same folder."""

import csv
import errno
import re
import shutil
import sys
from pathlib import Path

import pytest

from ocnn.train import Classification, load_config, predict, train
from ocnn.train._run import folder as run_folder
from tests.test_atomic import full_disk
from tests.train.support import ONE_STEP, configure

# Otherwise pytest captures the output in a file, which the full disk would refuse too.
pytestmark = pytest.mark.usefixtures("capsys")


@pytest.fixture
def classify(classifier, objects, tmp_path):
    path = Path(classifier.config.output, "last.ckpt")
    return lambda *places: predict(path, [objects / place for place in places], tmp_path)


def files_in(table):
    with table.open(newline="") as file:
        return [Path(row["file"]).parts[-3] for row in csv.DictReader(file)]


def test_only_an_unedited_config_of_ours_is_replaced(scenes, tmp_path):
    own, ours = Path(shutil.copy(scenes / "config.yaml", tmp_path)), tmp_path / "config.2.yaml"

    def start(*overrides):
        (tmp_path / "last.ckpt").unlink(missing_ok=True)
        return train(configure(scenes, tmp_path, *ONE_STEP, "data.val=[]", *overrides)).config

    start()
    assert start("train.seed=1") == load_config(ours)
    ours.write_text(edited := ours.read_text().replace("seed: 1", "seed: 7"))
    assert start() == load_config(tmp_path / "config.3.yaml")
    assert (own.read_text(), ours.read_text()) == ((scenes / "config.yaml").read_text(), edited)


def test_a_finished_run_says_that_new_data_is_not_trained_on(scenes, checkpoint, tmp_path, capsys):
    before = checkpoint.with_name("config.yaml").read_bytes()
    train(configure(shutil.copytree(scenes, tmp_path / "more"), checkpoint.parent))
    assert re.search(r"(?s)trained on data\.root=.*nothing is trained", capsys.readouterr().out)
    assert checkpoint.with_name("config.yaml").read_bytes() == before


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize(
    ("room", "epochs", "name"), [(0, 1, "config.yaml"), (2000, 30, "logs"), (9000, 1, "last.ckpt")]
)
def test_a_full_disk_ends_a_run_with_the_file_and_the_cause(scenes, tmp_path, room, epochs, name):
    overrides = f"train.epochs={epochs}", "train.checkpoint_every=99", "data.val=[]"
    config = configure(scenes, tmp_path, *ONE_STEP, *overrides)
    message = rf"{name}\S* cannot be written: File too large"
    with pytest.raises(OSError, match=message), full_disk(room):
        train(config)


def test_a_preview_is_replaced_whole_or_not_at_all(scenes, checkpoint, tmp_path):
    source, preview = scenes / "val" / "2.laz", tmp_path / "2.laz.png"
    predict(checkpoint, [source], tmp_path)
    before = preview.read_bytes()
    with full_disk(len(before) - 1):
        report = predict(checkpoint, [source], tmp_path)
    assert "2.laz.png cannot be written" in report.failed[source]
    assert preview.read_bytes() == before


@pytest.mark.filterwarnings("ignore:.*--resume will repeat")
def test_the_table_survives_a_full_disk_and_a_run_that_labels_nothing(classify, tmp_path):
    classify("pole/val")
    with pytest.raises(OSError, match=r"predictions\.csv cannot be written"), full_disk(50):
        classify("pole/val")
    assert classify("absent.npy").failed
    assert files_in(tmp_path / "predictions.csv") == ["pole"] * 3
    assert len([path for path in tmp_path.iterdir() if path.is_file()]) == 1


def test_a_table_of_other_files_is_kept(classify, tmp_path):
    classify("pole/val")
    with pytest.warns(match=r"now in .*predictions\.1\.csv"):
        classify("slab/val")
    classify("slab/val", "pole/val")
    tables = {path.name: len(files_in(path)) for path in tmp_path.glob("*.csv")}
    assert tables == {"predictions.1.csv": 3, "predictions.csv": 6}
    assert files_in(tmp_path / "predictions.1.csv") == ["pole"] * 3


def test_an_interrupted_run_writes_the_rows_that_it_has(classify, tmp_path, monkeypatch):
    def interrupt_the_next(*args):
        monkeypatch.setattr(Classification, "predict", interrupt)
        return original(*args)

    def interrupt(*args):
        raise KeyboardInterrupt

    original = Classification.predict
    monkeypatch.setattr(Classification, "predict", interrupt_the_next)
    with pytest.raises(KeyboardInterrupt):
        classify("pole/val")
    assert files_in(tmp_path / "predictions.csv") == ["pole"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs flock")
@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_without_flock_a_live_run_holds_its_folder_and_a_dead_one_does_not(
    tmp_path, monkeypatch, code
):
    def no_flock(*args):
        raise OSError(code, "not supported")

    monkeypatch.setattr("fcntl.flock", no_flock)
    obtain = run_folder._obtain
    with run_folder.lock_folder(tmp_path / "live"), monkeypatch.context() as impatient:
        impatient.setattr(run_folder, "_obtain", lambda lease, seconds: obtain(lease, 0))
        with pytest.raises(OSError, match="Another run"), run_folder.lock_folder(tmp_path / "live"):
            pass

    monkeypatch.setattr(run_folder, "_LEASE_SECONDS", 0.5)
    with run_folder.lock_folder(tmp_path / "live"):
        # The copy names a living process, as a job on another host may, but nobody renews it.
        shutil.copytree(tmp_path / "live", tmp_path / "dead")
    with run_folder.lock_folder(tmp_path / "dead"):
        pass
