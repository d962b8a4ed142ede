"""Copying many tensors at once gives what copying each would."""

import pytest
import torch

from ocnn._fusion.node import cast_together

pytestmark = pytest.mark.triton

# More than one launch takes, with sizes around a program's block, and some that are empty.
SHAPES = [(), (0,), (3,), (8,), (2, 0), (5, 7), (8191,), (2, 4096), (27, 16, 40), (1, 8, 1)] * 4


def random_tensors(device, dtype=torch.float32):
    """Every third starts at an odd address."""
    sizes = [torch.Size(shape).numel() for shape in SHAPES]
    flat = [torch.randn(n + 1, device=device).to(dtype) for n in sizes]
    parts = [t[1:] if i % 3 == 0 else t[:-1] for i, t in enumerate(flat)]
    return [part.view(shape) for part, shape in zip(parts, SHAPES, strict=True)]


def assert_equal(got, want):
    assert [(t.shape, t.dtype) for t in got] == [(t.shape, t.dtype) for t in want]
    assert all(map(torch.equal, got, want))


@pytest.mark.parametrize("transposed", [False, True])
def test_casts_are_aligned_and_contiguous(transposed, triton_device):
    tensors = random_tensors(triton_device)
    tensors[5] = tensors[5].t() if transposed else tensors[5]
    casts = cast_together(tensors, torch.float16)
    assert_equal(casts, [tensor.half() for tensor in tensors])
    assert all(cast.is_contiguous() and cast.data_ptr() % 16 == 0 for cast in casts)
