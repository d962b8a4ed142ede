import functools

import pytest
import torch


@pytest.fixture
def ask_pytorch_for_tf32():
    ask = functools.partial(setattr, torch.backends.cuda.matmul, "allow_tf32")
    yield ask
    ask(False)


@pytest.fixture
def precision(precision, ask_pytorch_for_tf32):
    """These layers use TF32 only if PyTorch's own setting asks for it too."""
    ask_pytorch_for_tf32(precision == "tf32")
    return precision
