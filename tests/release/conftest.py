import json
import logging
import zipfile

import pytest

from tests.release.support import RELEASES


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    """The folder that holds the pins of one release."""
    return request.param


@pytest.fixture
def pinned(release):
    return json.loads((release / "interface.json").read_text(encoding="utf-8"))


@pytest.fixture
def enter_run(release, tmp_path, monkeypatch):
    """Unpacks the training runs, and gives a function that makes one the working directory."""
    with zipfile.ZipFile(release / "runs.zip") as archive:
        archive.extractall(tmp_path)
    return lambda name: monkeypatch.chdir(tmp_path / name)


@pytest.fixture
def no_structured_trace(monkeypatch):
    """As for the tests of exports, where pytest's handler on this logger makes tracing crawl."""
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "addHandler", lambda handler: None)
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "handlers", [])
