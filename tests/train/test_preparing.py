"""`ocnn tune --config` runs what training and prediction will run, and saves no run."""

import os
import subprocess
import sys

import pytest
import torch

from ocnn.train._run import trial_steps
from ocnn.tuning._search import calls_of, workloads
from tests.train.support import REPOSITORY, configure

# It prints what was compiled, and whether anything was left to the background.
TRAIN = """
import sys, triton, ocnn.train
from ocnn._tuner import shared_tuner

def note(*, cache_hit, src, **_):
    compiled.extend([] if cache_hit else [src.name])

compiled, triton.knobs.compilation.listener = [], note
ocnn.train.train(ocnn.train.load_config(sys.argv[1], sys.argv[2:]))
print(compiled, shared_tuner.is_compiling, shared_tuner.revision)
"""


@pytest.mark.parametrize("data", ["scenes", "objects"])
def test_the_trial_has_a_training_step_and_an_inference(data, request, tmp_path, monkeypatch):
    monkeypatch.setattr(workloads, "check_gpu", lambda *args: None)
    config = configure(request.getfixturevalue(data), tmp_path / "run")
    with trial_steps(config, torch.device("cpu")) as steps:
        calls = calls_of(steps)
    training, inference = ([c.weights_shape for c in calls if c.weight_grad == on] for on in (1, 0))
    assert training == inference != []
    assert not (tmp_path / "run").exists()


@pytest.mark.gpu
def test_a_prepared_machine_compiles_nothing(scenes, tmp_path):
    settings = [f"data.root={scenes}", f"output={tmp_path / 'run'}", "train.device=cuda"]
    caches = {"TRITON_CACHE_DIR": str(tmp_path / "triton"), "OCNN_QUICK_START": "1"}

    def python(*args):
        command = [sys.executable, *args, scenes / "config.yaml", *settings]
        return subprocess.check_output(command, cwd=REPOSITORY, env=os.environ | caches, text=True)

    assert str(tmp_path / "triton") in python("-m", "ocnn", "tune", "--budget", "0", "--config")
    assert python("-c", TRAIN).splitlines()[-1] == "[] False 0"
