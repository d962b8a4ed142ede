import os
import subprocess
import sys

import pytest

from tools.compare_with_2x.signatures import accepts_every_call


@pytest.mark.skipif(
    not os.environ.get("OCNN_2X_FOLDER"),
    reason="needs ocnn 2.3.3 in OCNN_2X_FOLDER, which `make test` provides",
)
def test_every_public_name_layer_and_model_agrees_with_2x(pytestconfig):
    folder = os.environ["OCNN_2X_FOLDER"]
    command = [sys.executable, "-m", "tools.compare_with_2x", folder]
    run = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr


def test_only_added_defaults_and_optional_parameters_count_as_compatible():
    def signature(**defaults):
        return [(name, "POSITIONAL_OR_KEYWORD", default) for name, default in defaults.items()]

    theirs = signature(a=None, b="1")
    assert accepts_every_call(signature(a="0", b="1", c="2"), theirs)
    assert not accepts_every_call(signature(a=None, b="2"), theirs)
    assert not accepts_every_call(signature(b="1", a=None), theirs)
    assert not accepts_every_call(signature(a=None), theirs)
    assert not accepts_every_call(signature(a=None, b="1", c=None), theirs)
    assert not accepts_every_call(theirs, [*theirs, ("kwargs", "VAR_KEYWORD", None)])
