import os
import re
import runpy
import subprocess
import sys
import warnings

import pytest
from matplotlib.image import imread

from ocnn._support import exit_on_error
from ocnn.cli import main
from ocnn.train import load_task
from tests.train.support import REPOSITORY, arguments, child_environment


def test_the_demo_learns_and_draws(tmp_path, capsys):
    main(["demo", "-o", str(tmp_path / "demo.png"), "train.epochs=1", "train.samples_per_epoch=90"])
    output = capsys.readouterr().out
    assert re.search("Backend: (PyTorch|Triton)", output)
    assert float(re.search(r"unseen scenes: (\S+)", output)[1]) > 50
    assert imread(tmp_path / "demo.png").std() > 0


def test_a_mistake_ends_in_a_message_not_a_traceback(scenes, tmp_path):
    with pytest.raises(SystemExit, match=r"ocnn: error: .*'train\.epochs'"):
        main(["train", *arguments(scenes, tmp_path, "train.epoch=1")])


@pytest.mark.parametrize(
    ("task", "data"), [("segmentation", "scenes"), ("classification", "objects")]
)
def test_the_project_scripts_train(task, data, tmp_path, monkeypatch, request):
    script = str(REPOSITORY / "projects" / f"{task}.py")
    overrides = "train.epochs=1", "train.samples_per_epoch=1"
    argv = arguments(request.getfixturevalue(data), tmp_path, *overrides)
    monkeypatch.setattr(sys, "argv", [script, *argv])
    runpy.run_path(script, run_name="__main__")
    assert (tmp_path / "last.ckpt").exists()


def test_class_names_that_the_locale_lacks_do_not_stop_a_run(scenes, tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text((scenes / "config.yaml").read_text().replace("roof", "屋根"), "utf-8")
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    overrides = f"data.root={scenes}", f"output={tmp_path}", "train.samples_per_epoch=1"
    output = subprocess.check_output(
        [sys.executable, "-m", "ocnn", "train", config, *overrides, "train.progress_bar=true"],
        env=child_environment() | ascii_only,
    )
    assert rb"iou/\u5c4b\u6839" in output
    assert "屋根" in load_task(tmp_path / "last.ckpt").config.data.classes


def test_a_command_shows_a_warning_as_one_line_without_source():
    with exit_on_error("ocnn"):
        shown = warnings.formatwarning("a\x1b.las is odd.", UserWarning, __file__, 1)
    assert shown == "ocnn: warning: a\\x1b.las is odd.\n"
    assert __file__ in warnings.formatwarning("odd", UserWarning, __file__, 1)


def test_without_lightning_the_command_says_what_to_install():
    program = "import sys, ocnn.cli; sys.modules['lightning'] = None; ocnn.cli.main()"
    result = subprocess.run(
        [sys.executable, "-c", program, "demo"],
        env=child_environment(),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1
    assert result.stderr.startswith("ocnn: error:")
    assert 'pip install ".[train]"' in result.stderr


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX pipes")
@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_reader_that_stops_early_ends_the_command_in_silence(unbuffered):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as pipe:
        result = subprocess.run(
            [sys.executable, "-m", "ocnn", "info"],
            env=child_environment() | {"PYTHONUNBUFFERED": unbuffered},
            stdout=pipe,
            stderr=subprocess.PIPE,
        )
    assert (result.returncode, result.stderr) == (141, b"")
