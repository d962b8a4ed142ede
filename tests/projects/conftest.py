import sys

import pytest
import torch

from tests.projects.raw_layouts import PROJECTS

# The scripts import each other, as they can when they are run from their folder.
sys.path.append(str(PROJECTS))


@pytest.fixture(scope="package", autouse=True)
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
