from pathlib import Path

import torch

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/interface.json"))
RUNS = sorted(Path(__file__).parent.glob("*/runs.zip"))
assert RELEASES and RUNS, "the pins are missing"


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


def assert_has_attributes(value, names):
    missing = [name for name in names if not hasattr(value, name)]
    assert not missing, f"{type(value).__name__} lacks {missing}"
