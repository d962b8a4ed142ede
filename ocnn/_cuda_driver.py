"""Launches a loaded CUDA kernel with one call of the driver.

Triton's launcher asks the driver about every pointer and calls its hooks, which takes longer than
the launch itself. Here the grid and the arguments are written into one block of memory, in the
layout that the driver reports for the kernel.
"""

import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Iterator
from typing import Any

# Triton's names of the parameters' types; a tuple stands for several parameters.
Signature = tuple["str | Signature", ...]

_SCALAR_CODES = {"i32": "i", "i64": "q", "fp32": "f", "fp64": "d"}
# A CUlaunchConfig (grid, block, shared memory, stream, no attributes), and the arguments' size.
_HEADER = struct.Struct("7IPPIN")
_MAX_ARGUMENT_BYTES = 4096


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
) -> Callable[..., int] | None:
    """`launch(programs, stream, *args)` for a CUfunction, or None if it takes other parameters.

    A launch returns the driver's status, which is 0 unless nothing was launched.
    """
    if (driver := _driver()) is None:
        return None
    handle, launch_kernel = ctypes.c_void_p(function), driver.cuLaunchKernelEx
    write = block_writer(signature, list(_parameters(driver, handle)), threads, shared_memory)
    if write is None:
        return None

    def launch(*args: Any) -> int:
        memory, extra = _block.parts
        write(memory, *args)
        return launch_kernel(memory, handle, None, extra)

    return launch


def block_writer(
    signature: Signature, parameters: list[tuple[int, int]], threads: int, shared_memory: int
) -> Callable[..., None] | None:
    """`write(memory, programs, stream, *args)`, if the (offset, size) of each parameter is ours."""
    names = [f"arg{i}" for i in range(len(signature))]
    fields = [field for pair in zip(names, signature, strict=True) for field in _fields(*pair)]
    # Triton appends pointers to scratch memory, which none of our kernels uses.
    fields += [("0", "P")] * (len(parameters) - len(fields))
    values, codes = ", ".join(value for value, _ in fields), "".join(code for _, code in fields)
    sizes = [struct.calcsize(code) for code in codes]
    if parameters != [(struct.calcsize(codes[: i + 1]) - n, n) for i, n in enumerate(sizes)]:
        return None
    header = f"programs, 1, 1, {threads}, 1, 1, {shared_memory}, stream, 0, 0"
    # Written out as source, since a loop over the arguments would cost as much as the launch.
    source = (
        f"lambda memory, programs, stream, {', '.join(names)}: "
        f"pack(memory, 0, {header}, {struct.calcsize(codes)}, {values})"
    )
    return eval(source, {"pack": struct.Struct(_HEADER.format + codes).pack_into})


def _fields(name: str, kind: "str | Signature") -> list[tuple[str, str]]:
    """The expression and the `struct` code of each value in the argument `name`."""
    if isinstance(kind, tuple):
        return [field for i, item in enumerate(kind) for field in _fields(f"{name}[{i}]", item)]
    return [(f"{name}.data_ptr()", "P") if kind[0] == "*" else (name, _SCALAR_CODES[kind])]


def _parameters(driver: Any, function: ctypes.c_void_p) -> Iterator[tuple[int, int]]:
    index, offset, size = ctypes.c_size_t(), ctypes.c_size_t(), ctypes.c_size_t()
    while not driver.cuFuncGetParamInfo(function, index, ctypes.byref(offset), ctypes.byref(size)):
        yield offset.value, size.value
        index.value += 1
