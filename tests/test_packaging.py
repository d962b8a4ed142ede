"""What the wheel holds, and what works with the core dependencies alone."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]

# None in sys.modules makes an import fail as if the package were not installed.
ONLY_THE_CORE = """
import sys
for_training = "lightning torchmetrics pydantic yaml tensorboard tqdm matplotlib onnx onnx_ir"
sys.modules.update(dict.fromkeys(f"triton laspy lazrs lzf torchvision {for_training}".split()))
sys.modules["pye57"] = None
import torch, ocnn, ocnn.cli
"""


def python(*arguments, cwd, path=ROOT):
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(path), *(p for p in sys.path if Path(p) != ROOT)]),
        "CUDA_VISIBLE_DEVICES": "",
    }
    return subprocess.run(
        [sys.executable, *arguments], cwd=cwd, env=environment, capture_output=True, text=True
    )


def files_in(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder) for path in files if "__pycache__" not in path.parts}


def test_the_wheel_holds_the_whole_package_and_runs(tmp_path):
    pytest.importorskip("build.__main__", reason="needs the package build")
    pytest.importorskip("setuptools", minversion="77")
    source, site = tmp_path / "source", tmp_path / "site"
    for name in ("ocnn", "projects", "tools"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)

    # Without --wheel, the wheel is made from the source distribution, which tests that too.
    built = python("-m", "build", "--no-isolation", cwd=source)
    assert built.returncode == 0, built.stdout + built.stderr
    (wheel,) = source.glob("dist/*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)

    assert files_in(site / "ocnn") == files_in(source / "ocnn") >= {Path("py.typed")}
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {"ocnn"}
    code = "print(ocnn.__file__); ocnn.cli.main(['info'])"
    info = python("-c", ONLY_THE_CORE + code, cwd=tmp_path, path=site)
    assert info.stdout.startswith(str(site)), info.stderr
    assert "triton is not installed" in info.stdout


def test_a_unet_trains_without_triton_or_any_extra(tmp_path):
    code = """
torch.manual_seed(0)
xyz = torch.rand(200, 3)
octree = ocnn.octree.Octree.from_points(xyz, depth=5)
data, labels = octree.get_input_feature("P", nempty=True), (xyz[:, 2] > 0.5).long()
model = ocnn.models.UNet(3, 2, nempty=True)
optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
for _ in range(6):
    loss = torch.nn.functional.cross_entropy(model(data, octree, 5, octree.query_points), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(loss.item())
"""
    done = python("-c", ONLY_THE_CORE + code, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    first, *_, last = map(float, done.stdout.split())
    assert last < 0.7 * first


@pytest.mark.parametrize(
    ("code", "extra"),
    [
        ("ocnn.cli.main(['demo'])", "train"),
        ("ocnn.cli.main(['predict', 'last.ckpt', 'scan.ply', '-o', 'out'])", "train"),
        ("ocnn.cli.main(['export', 'last.ckpt', '-o', 'model.onnx'])", "export"),
        ("ocnn.io.write_points('scan.laz', ocnn.octree.Points(torch.rand(5, 3)))", "io"),
        ("print(1, file=open('a.e57', 'w'), flush=True); ocnn.io.read_points('a.e57')", "e57"),
        ("ocnn.models.Image2Shape(4, 5)", "vision"),
        ("ocnn.tuning.tune_shapes([], device='cuda')", "tune"),
    ],
)
def test_a_missing_extra_gives_the_install_command(code, extra, tmp_path):
    # With nothing to tune, the check for a GPU is all that stands before the progress bar.
    no_check = "ocnn.tuning._search.workloads.check_gpu = lambda *args: None\n"
    done = python("-c", ONLY_THE_CORE + no_check + code, cwd=tmp_path)
    assert done.returncode == 1
    assert done.stderr.endswith(f'pip install ".[{extra}]"\n'), done.stderr


def test_the_oldest_versions_that_are_tested_are_the_floors():
    groups = PROJECT["optional-dependencies"] | {"core": PROJECT["dependencies"]}
    needs = (need for name in groups.keys() - {"test", "lint", "docs"} for need in groups[name])
    floors = re.findall(r"^([\w-]+)\S*>=([\d.]+)", "\n".join(needs), re.MULTILINE)
    lines = (ROOT / "constraints-oldest.txt").read_text(encoding="utf-8").splitlines()
    assert floors and {f"{name}=={version}.*" for name, version in floors} <= set(lines)


def test_every_extra_that_the_code_names_exists_and_is_in_the_manual():
    source = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "ocnn").rglob("*.py"))
    named = set(re.findall(r'require\([\w".]+, "(\w+)"\)', source))
    extras = PROJECT["optional-dependencies"].keys()
    assert named == extras - {"test", "lint", "docs"}
    manual = (ROOT / "docs" / "installing.md").read_text(encoding="utf-8")
    assert [extra for extra in extras if f"`{extra}`" not in manual] == []
