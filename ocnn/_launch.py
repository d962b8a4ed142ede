"""Compiles kernels for explicit signatures, and launches them with little work on the host.

Triton's `kernel[grid](...)` inspects every argument on every call, and compiles again when an
integer becomes 1 or a multiple of 16. Stating the signature once avoids both, and lets a machine
without a GPU compile exactly what a GPU would run.
"""

import functools
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from ocnn import _backend
from ocnn._backend import Gpu, gpu_of

_INTERPRETED = _backend.flag("TRITON_INTERPRET")
_POINTER_TYPES = {
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.float32: "*fp32",
    torch.float64: "*fp64",
    torch.int8: "*i8",
    torch.int32: "*i32",
    torch.int64: "*i64",
}


Types = tuple["torch.dtype | str | Types", ...]


class Kernel:
    """A `@triton.jit` function with its constants, which are its last parameters, filled in.

    `types` describes the first parameters: a dtype is a tensor that is 16-byte aligned, and a
    string is a type of Triton's, such as "fp32" or `unaligned(dtype)`; a tuple of these
    is a tuple. The rest are int32. The first must be a tensor. A launch checks none of this.
    """

    def __init__(
        self,
        function: Any,
        types: Types,
        options: tuple[tuple[str, int], ...],
        constants: dict[str, Any],
    ) -> None:
        self._function = function
        self._types = types
        self._options = {"enable_fp_fusion": True, **dict(options)}
        self._constants = {n: constants[n] for n in function.arg_names if n in constants}
        self._values = tuple(self._constants.values())
        self._loaded: dict[int, Any] = {}

    def compile(self, gpu: Gpu) -> Any:
        """Triton's compiled kernel, through its disk cache. `gpu` need not be present."""
        types = dict.fromkeys(self._function.arg_names, "i32")
        aligned: dict[tuple[int, ...], Any] = {}

        def spell(kind: Any, *position: int) -> Any:
            if isinstance(kind, tuple):
                return tuple(spell(item, *position, i) for i, item in enumerate(kind))
            if isinstance(kind, torch.dtype):
                aligned[position] = [["tt.divisibility", 16]]
                return _POINTER_TYPES[kind]
            return kind

        types |= zip(self._function.arg_names, spell(self._types), strict=False)
        types |= dict.fromkeys(self._constants, "constexpr")
        if gpu.vendor == "amd":
            target = GPUTarget("hip", gpu.architecture, gpu.warp_size)
        else:
            target = GPUTarget("cuda", int(gpu.architecture.removeprefix("sm_")), gpu.warp_size)
        source = ASTSource(self._function, types, self._constants, aligned)
        return triton.compile(source, target=target, options=self._options)

    def load(self, device: torch.device) -> None:
        """Makes the kernel ready to launch. Raises if it does not compile or fit."""
        if not _INTERPRETED and device.index not in self._loaded:
            compiled = self.compile(gpu_of(device))
            with torch.cuda.device(device):
                compiled[1, 1, 1]  # Asking for a launcher loads the binary and checks its size.
            self._loaded[device.index] = compiled

    def __call__(self, programs: int, *args: Any) -> None:
        """Launches on the current stream of the first tensor's device."""
        if _INTERPRETED:
            self._function[programs,](*args, **self._constants)
            return
        index = args[0].get_device()
        if index not in self._loaded:
            self.load(args[0].device)
        launch, (current_stream, is_only_gpu) = self._loaded[index][programs, 1, 1], _driver()
        if is_only_gpu or index == torch.cuda.current_device():
            launch(*args, *self._values, stream=current_stream(index))
        else:
            with torch.cuda.device(index):
                launch(*args, *self._values, stream=current_stream(index))


@functools.cache
def _driver() -> tuple[Callable[[int], int], bool]:
    """Looked up once, since asking for the current device on every launch adds up."""
    return triton.runtime.driver.active.get_current_stream, torch.cuda.device_count() == 1


@functools.cache
def specialize(
    function: Any,
    types: Types,
    options: tuple[tuple[str, int], ...] = (),
    **constants: Any,
) -> Kernel:
    """The one `Kernel` for these settings, shared by all who ask for them."""
    return Kernel(function, types, options, constants)


def load_all(kernels: Iterable[Kernel], device: torch.device) -> dict[Kernel, BaseException]:
    """Loads the kernels in parallel, and returns why some of them cannot run."""
    with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool:
        loading = {kernel: pool.submit(kernel.load, device) for kernel in dict.fromkeys(kernels)}
    return {kernel: error for kernel, done in loading.items() if (error := done.exception())}


@triton.jit
def _probe_kernel(out_ptr: tl.tensor, pair: tl.tensor) -> None:
    tl.store(out_ptr, pair[0] + pair[1])


def probe_kernel() -> Kernel:
    """The least kernel with a signature like ours, to learn whether a Triton can build them."""
    return specialize(_probe_kernel, (torch.int32, ("i32", "i32")))


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def unaligned(dtype: torch.dtype) -> str:
    """The type of a tensor that may start at any element."""
    return _POINTER_TYPES[dtype]


def packed(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor, or a copy that is contiguous and 16-byte aligned."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor
