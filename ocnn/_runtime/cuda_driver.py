"""Launches a loaded CUDA kernel with one call of the driver.

Triton's launcher asks the driver about every pointer and calls its hooks, which adds about a third
to a launch. Here the grid and the arguments are written into one block of memory, in the layout
that the driver reports for the kernel.
"""

import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Iterator
from typing import Any

# Triton's names of the parameters' types; a tuple stands for several parameters.
Signature = tuple["str | Signature", ...]
# From (programs, stream, arguments) to the driver's status, which is 0 unless nothing was launched.
DirectLaunch = Callable[[int, int, tuple], int]

_SCALAR_CODES = {"i32": "i", "i64": "q", "fp32": "f", "fp64": "d"}
# A CUlaunchConfig (grid, block, shared memory, stream, no attributes), and the arguments' size.
_HEADER = struct.Struct("7IPPIN")
_MAX_ARGUMENT_BYTES = 4096
_LAUNCH_SOURCE = """
def launch(programs, stream, args):
    {names}, = args
    memory, extra = block.parts
    pack(memory, 0, programs, 1, 1, {threads}, 1, 1, {shared}, stream, 0, 0, {size}, {values})
    return cuLaunchKernelEx(memory, function, None, extra)
"""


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
    codes = _codes(signature, list(_parameters(driver, handle)))
    if codes is None:
        return None
    names = [f"arg{i}" for i in range(len(signature))]
    values = [value for pair in zip(names, signature, strict=True) for value, _ in _fields(*pair)]
    # Written out as source, so that no launch has to loop over its arguments.
    source = _LAUNCH_SOURCE.format(
        names=", ".join(names),
        threads=threads,
        shared=shared_memory,
        size=struct.calcsize(codes),
        values=", ".join(values + ["0"] * (len(codes) - len(values))),
    )
    scope: dict[str, Any] = {
        "block": _block,
        "pack": struct.Struct(_HEADER.format + codes).pack_into,
        "cuLaunchKernelEx": driver.cuLaunchKernelEx,
        "function": handle,
    }
    exec(source, scope)
    return scope["launch"]


def capture_id(stream: int) -> int | None:
    """The driver's number for the capture that `stream` is in, or None if it cannot be asked."""
    status, number = ctypes.c_int(), ctypes.c_uint64()
    pointers = ctypes.c_void_p(stream), ctypes.byref(status), ctypes.byref(number)
    if (driver := _driver()) is None or driver.cuStreamGetCaptureInfo(*pointers):
        return None
    return number.value


def _codes(signature: Signature, parameters: list[tuple[int, int]]) -> str | None:
    """The `struct` format of the arguments, if it gives each parameter its (offset, size)."""
    codes = "".join(code for _, code in _fields("", signature))
    # Triton appends pointers to scratch memory, which none of our kernels uses.
    codes = codes.ljust(len(parameters), "P")
    sizes = [struct.calcsize(code) for code in codes]
    layout = [(struct.calcsize(codes[: i + 1]) - size, size) for i, size in enumerate(sizes)]
    return codes if layout == parameters else None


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
