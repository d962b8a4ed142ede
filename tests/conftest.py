import os
import tempfile

import hypothesis
import pytest
import torch

# Set before ocnn is imported, and inherited by subprocesses: no test may touch the user's cache.
_scratch = tempfile.TemporaryDirectory()
os.environ["OCNN_AUTOTUNE_CACHE_PATH"] = f"{_scratch.name}/autotune.json"
os.environ.setdefault("OCNN_AUTOTUNE", "off")

if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

hypothesis.settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=25
)
hypothesis.settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)
