"""The tuning cache of a release is still read, and saving it loses nothing."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from ocnn._operands import Problem
from ocnn._runtime import Gpu
from ocnn._tuner.candidates import default_config, list_candidates
from ocnn._tuner.results import UserCache
from tests.release.support import only_with

pytestmark = only_with("tuning")

SCRIPT = """
import json
from ocnn.nn.kernels import autotuner
print(json.dumps(autotuner.get_autotune_cache()))
autotuner.load_autotune_cache({"another device": {"key": {}}})
autotuner.save_autotune_cache()
"""


def test_the_cache_is_read_and_kept(release, tmp_path, pytestconfig):
    path = shutil.copy(release / "tuning" / "autotune.json", tmp_path)
    released = json.loads((tmp_path / "autotune.json").read_bytes())["devices"]
    # In a process of its own, because the cache in memory cannot be emptied.
    printed = subprocess.check_output(
        [sys.executable, "-c", SCRIPT],
        cwd=pytestconfig.rootpath,
        env=os.environ | {"OCNN_AUTOTUNE_CACHE_PATH": str(path)},
    )
    assert json.loads(printed) == released
    saved = json.loads((tmp_path / "autotune.json").read_bytes())["devices"]
    assert saved == released | {"another device": {"key": {}}}


def expected(release, part):
    """Each entry of one part of `expected.json`, with its problem and its device."""
    pinned = json.loads((release / "tuning" / "expected.json").read_bytes())
    gpus = {gpu["name"]: Gpu(**gpu) for gpu in pinned["gpus"]}
    return [(entry, Problem(**entry["problem"]), gpus[entry["gpu"]]) for entry in pinned[part]]


def test_its_results_are_still_used(release, tmp_path, monkeypatch):
    """They count as results of version 1 of the plain design."""
    triton = pytest.importorskip("triton")
    text = (release / "tuning" / "autotune.json").read_text()
    (tmp_path / "cache.json").write_text(
        re.sub(r"triton=\S+", f"triton={triton.__version__}", text)
    )
    monkeypatch.setenv("OCNN_AUTOTUNE_CACHE_PATH", str(tmp_path / "cache.json"))
    cache = UserCache()
    for entry, problem, gpu in expected(release, "cached"):
        result = cache.find(problem, entry["bucket"], gpu)
        assert (result.config.to_mapping(), result.search) == (entry["config"], entry["search"])


def test_its_candidate_file_gives_the_same_configs(release, monkeypatch):
    monkeypatch.setenv("OCNN_AUTOTUNE_CANDIDATES", str(release / "tuning" / "candidates.toml"))
    for entry, problem, gpu in expected(release, "candidates"):
        assert default_config(problem, gpu).to_mapping() == entry["default"]
        for search in ("quick", "full"):
            assert [c.to_mapping() for c in list_candidates(problem, gpu, search)] == entry[search]
