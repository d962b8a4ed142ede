import pytest
import torch


@pytest.fixture
def precision(precision, monkeypatch):
    """These layers use TF32 only if PyTorch's own setting asks for it too."""
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", precision == "tf32")
    return precision
