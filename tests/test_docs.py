"""The samples of the README and the manual run, and its tables name what the code has."""

import dataclasses
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from ocnn import _runtime
from ocnn._operands import Problem
from ocnn._tuner import candidates

ROOT = Path(__file__).parents[1]
PAGES = {
    path.name: path.read_text(encoding="utf-8")
    for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
}
NEEDS_GPU, NEEDS_TRITON = "# needs a GPU\n", "# needs Triton\n"
# These pages use a data set, and the second uses the checkpoint that the first makes.
TRAINING_PAGES = ("training.md", "prediction.md")
# The samples of onnx.md run in tests/export, which has an exported file for them.
TESTED_APART = (*TRAINING_PAGES, "onnx.md")


def blocks(page, language):
    return list(re.finditer(rf"^```{language}\n(.*?)^```", PAGES[page], re.DOTALL | re.MULTILINE))


def script(page, gpu=False):
    """The page's Python, on the lines where it stands, so that a traceback leads to it."""
    text = ""
    for block in blocks(page, "python"):
        if gpu or not block[1].startswith(NEEDS_GPU):
            line = PAGES[page].count("\n", 0, block.start(1))
            text += "\n" * (line - text.count("\n")) + block[1]
    return text


def run(page, folder, gpu=False, **variables):
    """Runs in a process of its own, since samples change settings and fill the tuning cache."""
    source = folder / f"{page}.py"
    source.write_text(script(page, gpu), encoding="utf-8")
    variables["PYTHONPATH"] = os.pathsep.join([str(ROOT), *sys.path])
    variables["OCNN_AUTOTUNE_CACHE_PATH"] = str(folder / "autotune.json")
    if not gpu:
        variables["CUDA_VISIBLE_DEVICES"] = ""
    done = subprocess.run(
        [sys.executable, source],
        cwd=folder,
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("page", [p for p in PAGES if script(p) and p not in TESTED_APART])
def test_samples_run_on_the_cpu(page, tmp_path):
    if ".laz" in script(page):
        pytest.importorskip("lazrs")
    interpreted = NEEDS_TRITON in script(page)
    if interpreted:
        pytest.importorskip("triton")
    run(page, tmp_path, TRITON_INTERPRET=str(int(interpreted)))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "page", [p for p in PAGES if any(n in script(p, True) for n in (NEEDS_GPU, NEEDS_TRITON))]
)
def test_samples_run_on_a_gpu(page, tmp_path):
    # With the default as the only candidate, a full search takes seconds.
    candidates = tmp_path / "candidates.toml"
    candidates.write_text("format = 1\n[[rule]]\nquick = []\nfull = []\n")
    run(page, tmp_path, gpu=True, OCNN_AUTOTUNE_CANDIDATES=str(candidates))


def test_samples_train_and_then_predict(tmp_path):
    pytest.importorskip("ocnn.train")
    pytest.importorskip("lazrs")
    from tests.train.support import SEGMENTATION, scene, write_las

    (tmp_path / "site.yaml").write_text(SEGMENTATION)
    for seed, name in enumerate(["scans/train/a.laz", "scans/val/b.laz", "north.laz"]):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        write_las(tmp_path / name, *scene(seed))
    for page in TRAINING_PAGES:
        run(page, tmp_path)
    assert (tmp_path / "labelled" / "north.laz").is_file()


def test_the_sample_config_loads(tmp_path):
    train = pytest.importorskip("ocnn.train")
    path = tmp_path / "site.yaml"
    path.write_text(blocks("training.md", "yaml")[0][1])
    config = train.load_config(path, ["data.root=scans"])
    assert config.data.classes == {"ground": [2], "vegetation": [3, 4, 5], "building": [6]}


def test_the_sample_candidates_apply(tmp_path, monkeypatch):
    path = tmp_path / "candidates.toml"
    path.write_text(blocks("tuning.md", "toml")[0][1])
    monkeypatch.setenv("OCNN_AUTOTUNE_CANDIDATES", str(path))
    gpu = _runtime.Gpu("NVIDIA GeForce RTX 4090", "nvidia", "sm_89", 99 * 1024, 128)
    config = candidates.default_config(Problem("forward", "float16", 27, 128, 128), gpu)
    assert (config.block_rows, config.stages, config.split_k) == (128, 5, 2)


def names_in_table(page, heading):
    """What stands in backticks in the first column of the table with this heading."""
    table = re.search(rf"^\| {re.escape(heading)}.*\n((?:\|.*\n)+)", PAGES[page], re.MULTILINE)
    cells = [row.split("|")[1] for row in table[1].splitlines()]
    return set(re.findall(r"`([^`]+)`", " ".join(cells)))


def test_every_environment_variable_is_listed():
    assert names_in_table("tuning.md", "Variable") == set(_runtime.current_settings())


def test_every_key_of_a_training_config_is_listed():
    sections = vars(pytest.importorskip("ocnn.train").Config())
    plain = {name for name, value in sections.items() if not dataclasses.is_dataclass(value)}
    assert names_in_table("training.md", "Key") == plain
    for name in sections.keys() - plain:
        assert names_in_table("training.md", f"`{name}.`") == set(vars(sections[name])), name
