"""A tiny kernel, built once to learn whether the installed Triton works on a card."""

import torch
import triton
import triton.language as tl

from ocnn._runtime.launch import Kernel, specialize


@triton.jit
def _probe_kernel(out_ptr: tl.tensor, pair: tl.tensor) -> None:
    tl.store(out_ptr, pair[0] + pair[1])


def probe_kernel() -> Kernel:
    """It takes a tuple, because our kernels do and older versions of Triton cannot."""
    return specialize(_probe_kernel, (torch.int32, ("i32", "i32")))
