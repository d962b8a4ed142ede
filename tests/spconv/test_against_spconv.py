"""The same programs on the CPU build of spconv and, through `install`, on ours."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from ocnn import spconv

FOLDER = Path(os.environ.get("SPCONV_FOLDER", "nowhere"))


@pytest.mark.skipif(
    not (FOLDER / "spconv").is_dir(),
    reason="needs spconv's CPU build in SPCONV_FOLDER, which `make test` provides on Linux",
)
def test_layers_and_networks_give_its_results_with_its_weights(tmp_path, pytestconfig):
    command = [sys.executable, "-m", "tests.spconv.programs", tmp_path / "saved.pt"]
    # On more than one thread, spconv's results are several per cent off.
    theirs = {"PYTHONPATH": str(FOLDER.resolve()), "OMP_NUM_THREADS": "1"}
    for arguments, settings in ([], theirs), (["--ours"], {}):
        run = subprocess.run(
            command + arguments,
            cwd=pytestconfig.rootpath,
            env=os.environ | settings,
            capture_output=True,
            text=True,
        )
        assert run.returncode == 0, run.stdout + run.stderr


def test_nothing_is_aliased_until_install_and_nothing_is_replaced(monkeypatch):
    assert "spconv" not in sys.modules
    monkeypatch.setitem(sys.modules, "spconv", os)
    with pytest.raises(RuntimeError, match="before the first import"):
        spconv.install()
