"""The check that no package reads another's private files can fail."""

import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("importlinter")

CONFIG = """
[importlinter]
root_package = toy
contract_types =
    private_files: tools.import_rules.PrivateFiles
[importlinter:contract:private]
name = private
type = private_files
"""


@pytest.mark.parametrize(
    "statement, passes",
    [("from toy.a._core import value", True), ("from toy.a._core.inner import value", False)],
)
def test_only_a_private_packages_init_may_be_imported(statement, passes, tmp_path, pytestconfig):
    files = {
        "toy/__init__.py": "",
        "toy/a/__init__.py": "",
        "toy/a/_core/__init__.py": "from toy.a._core.inner import value",
        "toy/a/_core/inner.py": "value = 1",
        "toy/b/__init__.py": f"def late():\n    {statement}",
        ".importlinter": CONFIG,
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    run = subprocess.run(
        [Path(sys.executable).with_name("lint-imports"), "--no-cache"],
        cwd=tmp_path,
        env={"PYTHONPATH": str(pytestconfig.rootpath), "LANG": "C.UTF-8"},
        capture_output=True,
        text=True,
    )
    assert ("1 kept" if passes else "1 broken") in run.stdout, run.stdout + run.stderr
