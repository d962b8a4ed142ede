"""The one table of tolerances: relative error against a float64 oracle."""

import torch

from ocnn.tuning._full_search import ERROR_LIMITS

TOLERANCES = {
    torch.float64: 1e-12,
    torch.float32: ERROR_LIMITS["float32"],
    "tf32": ERROR_LIMITS["tf32"],
    torch.float16: ERROR_LIMITS["float16"],
    torch.bfloat16: ERROR_LIMITS["bfloat16"],
    # Gradients through ReLUs and maxima. Rounding sends a fraction f of the units the other way,
    # and each is then wholly wrong, so the error is about sqrt(f) and not f. In float32 the limit
    # is one such unit in a few thousand; the other two are twice the worst that autocast on a CPU
    # showed for any model in eval mode.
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
