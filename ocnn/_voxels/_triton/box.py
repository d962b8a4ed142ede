"""How a kernel gets a box: as arguments, or from the device if a graph replays it."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ocnn._runtime import Types, unaligned
from ocnn._voxels.box import Box, DeviceBox


@triton.jit
def box_number(given: tl.tensor, number_ptr: tl.tensor, is_on_device: tl.tensor) -> tl.tensor:
    return tl.load(number_ptr, mask=is_on_device != 0, other=given)


def box_types(axes: int) -> Types:
    """Of the parameters `origin`, `extent`, `box_ptr` and `is_on_device`."""
    return *[("i32",) * (axes + 1)] * 2, unaligned(torch.int32), "i32"


def box_arguments(box: Box, unread: Tensor) -> tuple[Any, ...]:
    """`unread` is any int32 tensor, and fills the place of the pointer."""
    if isinstance(box, DeviceBox):
        return *[(0,) * len(box.extent)] * 2, box.numbers, True
    return *box, unread, False
