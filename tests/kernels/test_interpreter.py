"""Runs the tests of the kernels' values without a GPU.

Triton reads TRITON_INTERPRET when it is imported, so they need a process of their own.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytest.importorskip("triton", "3.7", "needs Triton 3.7: the interpreter of 3.6 fails on new numpy")
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU runs these tests")

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    "tests",
    [
        "tests/kernels",
        "tests/conv",
        "tests/octree",
        "tests/graphs",
        "tests/voxels",
        "tests/spconv",
        "tests/minkowski",
        "tests/test_compile.py",
    ],
)
def test_kernels_in_the_interpreter(tests):
    environment = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")}
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-x", "-rN", "-m", "triton and not gpu", tests],
        cwd=ROOT,
        env=environment | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0 and " passed" in run.stdout, run.stdout + run.stderr
