import json
import zipfile

import pytest

from tests.release.support import RELEASES, RUNS


@pytest.fixture(scope="session", params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    """The folder that holds the pins of one release."""
    return request.param


@pytest.fixture(scope="session")
def pinned(release):
    return json.loads((release / "interface.json").read_text(encoding="utf-8"))


@pytest.fixture(params=RUNS, ids=lambda archive: archive.parent.name)
def enter_run(request, tmp_path, monkeypatch):
    """Unpacks the training runs, and gives a function that makes one the working directory."""
    with zipfile.ZipFile(request.param) as archive:
        archive.extractall(tmp_path)
    return lambda name: monkeypatch.chdir(tmp_path / name)
