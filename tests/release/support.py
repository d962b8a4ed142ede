from pathlib import Path

import pytest
import torch


def releases_with(name):
    """The folders of the releases that have this pin."""
    folders = sorted(path.parent for path in Path(__file__).parent.glob(f"*/{name}"))
    assert folders, f"no release has {name}"
    return folders


def only_with(name):
    """Gives a test, as `release`, only the releases that have this pin."""
    folders = releases_with(name)
    return pytest.mark.parametrize("release", folders, ids=[folder.name for folder in folders])


RELEASES = releases_with("interface.json")


def assert_same_tensors(got, want, limit=1e-4):
    """Integers must be equal. The default limit allows for float32 on another CPU or PyTorch."""
    assert want, "nothing to compare"
    for name, expected in want.items():
        actual = got[name]
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), name
        if expected.is_floating_point():
            error = (actual - expected).norm() / (expected.norm().item() or 1.0)
            assert error <= limit, f"{name} has a relative error of {error:.1e}"
        else:
            assert torch.equal(actual, expected), name
