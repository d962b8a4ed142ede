"""The one table of tolerances: relative error against a float64 oracle."""

import torch

TOLERANCES = {
    torch.float64: 1e-12,
    torch.float32: 1e-5,
    "tf32": 2e-3,
    torch.float16: 2e-3,
    torch.bfloat16: 1e-2,
    # Gradients through several layers whose ReLUs are made to agree; see `relu_masks.py`.
    ("layers", torch.float64): 1e-9,
    ("layers", torch.float32): 5e-5,
    ("layers", "tf32"): 1e-2,
    ("layers", torch.float16): 1e-2,
    ("layers", torch.bfloat16): 5e-2,
    # Gradients through maxima, or through ReLUs that decide for themselves. Rounding sends a
    # fraction f of the units the other way, and each is then wholly wrong, so the error is about
    # sqrt(f) and not f. In float32 the limit is one such unit in a few thousand.
    ("switching", torch.float32): 2e-2,
    ("switching", torch.float16): 1.6e-1,
    ("switching", torch.bfloat16): 3e-1,
}


def relative_error(got, want):
    """|got - want| / |want| in the Euclidean norm; absolute where `want` is all zero."""
    got, want = got.detach().cpu().double(), want.detach().cpu().double()
    return ((got - want).norm() / (want.norm().item() or 1.0)).item()


def assert_close(got, want, precision=None):
    """`precision` is a key of TOLERANCES, by default the dtype of `got`."""
    assert got.shape == want.shape, f"shape {tuple(got.shape)}, expected {tuple(want.shape)}"
    error, limit = relative_error(got, want), TOLERANCES[precision or got.dtype]
    assert error <= limit, f"relative error {error:.2e} exceeds {limit:.0e}"


def assert_each_close(got, want, precision=None):
    """Compares two lists tensor by tensor, so that a small tensor cannot hide among large ones."""
    assert len(got) == len(want) > 0
    for index, (a, b) in enumerate(zip(got, want, strict=True)):
        try:
            assert_close(a, b, precision)
        except AssertionError as error:
            raise AssertionError(f"tensor {index} of shape {tuple(b.shape)}: {error}") from None
