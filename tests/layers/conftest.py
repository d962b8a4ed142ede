import pytest
import torch

from tests.layers.support import build


@pytest.fixture
def octree(device):
    return build().to(device)


@pytest.fixture(params=["float64", "float32", "float16", "bfloat16"])
def dtype(request):
    return getattr(torch, request.param)
