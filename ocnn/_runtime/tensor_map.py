"""The description of a matrix that Hopper's copy engine needs in order to read blocks of it."""

import ctypes
import dataclasses
from typing import Any

import torch
from torch import Tensor

# Triton's name and the driver's CUtensorMapDataType.
_ELEMENTS = {torch.float16: ("fp16", 6), torch.bfloat16: ("bf16", 9), torch.float32: ("fp32", 7)}
_L2_PROMOTION_128_BYTES = 2
_SIZE, _ALIGNMENT = 128, 128


@dataclasses.dataclass(frozen=True)
class TensorMap:
    """The type of a kernel's parameter that is read in blocks of `height` whole rows.

    Its argument is a contiguous matrix whose rows have `width` values, in 32, 64 or 128 bytes.
    """

    dtype: torch.dtype
    height: int
    width: int

    @property
    def triton_type(self) -> str:
        name, _ = _ELEMENTS[self.dtype]
        return f"tensordesc<{name}[{self.height}, {self.width}],{self._layout()!r}>"

    def for_triton(self, matrix: Tensor) -> Any:
        """The argument for Triton's launcher."""
        from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

        return TensorDescriptor.from_tensor(matrix, [self.height, self.width], self._layout())

    def encode(self, driver: Any, address: int, rows: int) -> bytes:
        """The CUtensorMap. Raises OSError if the driver refuses, as in a thread with no context."""
        memory = ctypes.create_string_buffer(_SIZE + _ALIGNMENT)
        start = ctypes.addressof(memory) + -ctypes.addressof(memory) % _ALIGNMENT
        row_bytes = self.width * self.dtype.itemsize
        wide, narrow = ctypes.c_uint64 * 2, ctypes.c_uint32 * 2
        # Sizes go from the innermost axis outwards, and only the outer axis has a stride.
        matrix = 2, ctypes.c_void_p(address), wide(self.width, rows), wide(row_bytes)
        block = narrow(self.width, self.height), narrow(1, 1)
        interleave, swizzle, fill = 0, (row_bytes // 16).bit_length() - 1, 0
        modes = interleave, swizzle, _L2_PROMOTION_128_BYTES, fill
        _, element = _ELEMENTS[self.dtype]
        if status := driver.cuTensorMapEncodeTiled(
            ctypes.c_void_p(start), element, *matrix, *block, *modes
        ):
            raise OSError(f"cuTensorMapEncodeTiled failed with status {status}")
        return ctypes.string_at(start, _SIZE)

    def _layout(self) -> Any:
        from triton.experimental.gluon.language import NVMMASharedLayout

        return NVMMASharedLayout(self.width * self.dtype.itemsize, 8 * self.dtype.itemsize, rank=2)
