"""Launches a loaded CUDA kernel with one call of the driver.

Triton's launcher asks the driver about every pointer and calls its hooks, which adds about a third
to a launch. Here the grid and the arguments are written into one block of memory, in the layout
that the driver reports for the kernel.
"""

import ctypes
import dataclasses
import functools
import struct
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

# Triton's name and the driver's CUtensorMapDataType.
_ELEMENTS = {torch.float16: ("fp16", 6), torch.bfloat16: ("bf16", 9), torch.float32: ("fp32", 7)}
_L2_PROMOTION_128_BYTES = 2
_MAP_SIZE, _MAP_ALIGNMENT = 128, 128

# Triton's names of the parameters' types; a tuple stands for several parameters.
Signature = tuple["str | TensorMap | Signature", ...]
# From (programs, stream, arguments) to the driver's status, which is 0 unless nothing was launched.
DirectLaunch = Callable[[int, int, tuple], int]

_SCALAR_CODES = {"i32": "i", "i64": "q", "fp32": "f", "fp64": "d"}
# A CUlaunchConfig (grid, block, shared memory, stream, no attributes), and the arguments' size.
_HEADER = struct.Struct("=7I4xQQI4xQ")
_MAX_ARGUMENT_BYTES = 4096
_LAUNCH_SOURCE = """
def launch(programs, stream, args):
    {names}, = args
    memory, extra = block.parts
    try:
        pack(memory, 0, programs, 1, 1, {threads}, 1, 1, {shared}, stream, 0, 0, {size}, {values})
    except OSError:
        return -1
    return cuLaunchKernelEx(memory, function, None, extra)
"""


@dataclasses.dataclass(frozen=True)
class TensorMap:
    """The type of a kernel's parameter that is read in blocks of `height` whole rows.

    Its argument is a contiguous matrix whose rows have `width` values, in 32, 64 or 128 bytes.
    Hopper's copy engine needs this description of it.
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
        memory = ctypes.create_string_buffer(_MAP_SIZE + _MAP_ALIGNMENT)
        start = ctypes.addressof(memory) + -ctypes.addressof(memory) % _MAP_ALIGNMENT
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
        return ctypes.string_at(start, _MAP_SIZE)

    def _layout(self) -> Any:
        from triton.experimental.gluon.language import NVMMASharedLayout

        return NVMMASharedLayout(self.width * self.dtype.itemsize, 8 * self.dtype.itemsize, rank=2)


class _LaunchBlock(threading.local):
    """One for each thread, since another may run between writing a block and launching it."""

    def __init__(self) -> None:
        memory = ctypes.create_string_buffer(_HEADER.size + _MAX_ARGUMENT_BYTES)
        arguments = ctypes.addressof(memory) + _HEADER.size
        size = arguments - ctypes.sizeof(ctypes.c_size_t)
        # CU_LAUNCH_PARAM_BUFFER_POINTER, CU_LAUNCH_PARAM_BUFFER_SIZE and CU_LAUNCH_PARAM_END.
        self.parts = memory, (ctypes.c_void_p * 5)(1, arguments, 2, size, 0)


_block = _LaunchBlock()


@functools.cache
def _driver() -> Any:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    return driver if hasattr(driver, "cuFuncGetParamInfo") else None  # since CUDA 12.4


def direct_launcher(
    function: int, signature: Signature, threads: int, shared_memory: int
) -> DirectLaunch | None:
    """A launcher for a CUfunction, or None if it takes other parameters than `signature`."""
    if (driver := _driver()) is None:
        return None
    handle = ctypes.c_void_p(function)
    parameters = list(_parameters(driver, handle))
    names = [f"arg{i}" for i in range(len(signature))]
    fields = [field for pair in zip(names, signature, strict=True) for field in _fields(*pair)]
    # Triton appends pointers to scratch memory, which none of our kernels uses.
    fields += [("0", "Q")] * (len(parameters) - len(fields))
    layout = _layout([code for _, code in fields], parameters)
    if layout is None:
        return None
    # Written out as source, so that no launch has to loop over its arguments.
    source = _LAUNCH_SOURCE.format(
        names=", ".join(names),
        threads=threads,
        shared=shared_memory,
        size=sum(parameters[-1]),
        values=", ".join(value for value, _ in fields),
    )
    scope: dict[str, Any] = {
        "block": _block,
        "pack": struct.Struct(_HEADER.format + layout).pack_into,
        "cuLaunchKernelEx": driver.cuLaunchKernelEx,
        "function": handle,
    }
    for name, kind in zip(names, signature, strict=True):
        if isinstance(kind, TensorMap):
            # PyTorch's allocator hands out the same few addresses in every step.
            scope[f"encode_{name}"] = functools.lru_cache(256)(
                functools.partial(kind.encode, driver)
            )
    exec(source, scope)
    return scope["launch"]


def capture_id(stream: int) -> int | None:
    """The driver's number for the capture that `stream` is in, or None if it cannot be asked."""
    status, number = ctypes.c_int(), ctypes.c_uint64()
    pointers = ctypes.c_void_p(stream), ctypes.byref(status), ctypes.byref(number)
    if (driver := _driver()) is None or driver.cuStreamGetCaptureInfo(*pointers):
        return None
    return number.value


def _layout(codes: list[str], parameters: list[tuple[int, int]]) -> str | None:
    """The `struct` format that puts each value at its (offset, size), or None if a size differs."""
    if [struct.calcsize(code) for code in codes] != [size for _, size in parameters]:
        return None
    ends = [0, *map(sum, parameters)]
    gaps = [offset - end for (offset, _), end in zip(parameters, ends, strict=False)]
    return "".join(f"{gap}x{code}" for gap, code in zip(gaps, codes, strict=True))


def _fields(name: str, kind: "str | TensorMap | Signature") -> list[tuple[str, str]]:
    """The expression and the `struct` code of each value in the argument `name`."""
    if isinstance(kind, tuple):
        return [field for i, item in enumerate(kind) for field in _fields(f"{name}[{i}]", item)]
    if isinstance(kind, TensorMap):  # Triton passes the matrix's shape and strides after its map.
        rows, width = f"{name}.shape[0]", str(kind.width)
        encoded = f"encode_{name}({name}.data_ptr(), {rows})"
        return [(encoded, "128s"), (rows, "i"), (width, "i"), (width, "q"), ("1", "q")]
    return [(f"{name}.data_ptr()", "Q") if kind[0] == "*" else (name, _SCALAR_CODES[kind])]


def _parameters(driver: Any, function: ctypes.c_void_p) -> Iterator[tuple[int, int]]:
    index, offset, size = ctypes.c_size_t(), ctypes.c_size_t(), ctypes.c_size_t()
    while not driver.cuFuncGetParamInfo(function, index, ctypes.byref(offset), ctypes.byref(size)):
        yield offset.value, size.value
        index.value += 1
