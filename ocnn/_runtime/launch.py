"""Compiles kernels for explicit signatures, and launches them with little work on the host.

Triton's `kernel[grid](...)` inspects every argument on every call, and compiles again when an
integer becomes 1 or a multiple of 16. Stating the signature once avoids both, and lets a machine
without a GPU compile exactly what a GPU would run.
"""

import functools
import importlib
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ocnn._runtime import private_names as private
from ocnn._runtime.cuda_driver import DirectLaunch, Signature, TensorMap, direct_launcher
from ocnn._runtime.settings import flag
from ocnn._runtime.triton_cache import compile_once, find_compiled

_POINTER_TYPES = {
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.float32: "*fp32",
    torch.float64: "*fp64",
    torch.int8: "*i8",
    torch.int16: "*i16",
    torch.int32: "*i32",
    torch.int64: "*i64",
}


Types = tuple["torch.dtype | str | TensorMap | Types", ...]


class Gpu(NamedTuple):
    """The properties of a GPU that decide how kernels are compiled and sized for it."""

    name: str
    vendor: str
    architecture: str
    shared_memory: int  # bytes that one program may use
    multiprocessors: int
    warp_size: int = 32

    @property
    def has_tf32(self) -> bool:
        return self.vendor != "amd" or self.architecture == "gfx942"


@functools.cache
def gpu_of(device: torch.device) -> Gpu:
    if flag("TRITON_INTERPRET"):
        return Gpu("interpreter", "interpreter", "interpreter", 1 << 20, 32)
    card: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        vendor, architecture = "amd", card.gcnArchName.split(":")[0]
        shared_memory = card.shared_memory_per_block
    else:
        vendor, architecture = "nvidia", f"sm_{card.major}{card.minor}"
        shared_memory = card.shared_memory_per_block_optin
    return Gpu(
        card.name, vendor, architecture, shared_memory, card.multi_processor_count, card.warp_size
    )


class Kernel:
    """A `@triton.jit` or `@gluon.jit` function with its constants filled in.

    `types` describes the first of the other parameters. A dtype stands for a 16-byte aligned
    tensor, a string for a Triton type such as "fp32" or `unaligned(dtype)`, and a tuple for a tuple
    of these. A `TensorMap` stands for a matrix. Any further parameters are int32. The very first
    must be a tensor, and no constant may come before an aligned one. A launch checks none of this.
    """

    def __init__(
        self,
        function: Any,
        types: Types,
        options: tuple[tuple[str, int], ...],
        constants: dict[str, Any],
    ) -> None:
        self._function = function
        self._interpreted = flag("TRITON_INTERPRET")
        self._types = types
        self._options = {"enable_fp_fusion": True, **dict(options)}
        self._constants = {n: constants[n] for n in function.arg_names if n in constants}
        self._parameters = [n for n in function.arg_names if n not in constants]
        self._compiled_for: set[Gpu] = set()
        self._loaded: dict[int, tuple[DirectLaunch | None, Callable[[int], int], bool, Any]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        function, options = self._function.fn, tuple(self._options.items())
        settings = self._types, options, self._constants
        return _unpickled, (function.__module__, function.__name__, *settings)

    @property
    def signature(self) -> Signature:
        """Triton's names for the types of the parameters that are not constants."""
        return _spelled(self._types) + ("i32",) * (len(self._parameters) - len(self._types))

    def compile(self, gpu: Gpu) -> Any:
        """Triton's compiled kernel, through its disk cache. `gpu` need not be present."""
        compiled = compile_once(self._source(), _target(gpu), self._options)
        self._compiled_for.add(gpu)
        return compiled

    def is_compiled(self, gpu: Gpu) -> bool:
        """Whether the disk cache has it. The interpreter needs nothing compiled."""
        if self._interpreted or gpu in self._compiled_for:
            return True
        if find_compiled(self._source(), _target(gpu), self._options):
            self._compiled_for.add(gpu)
        return gpu in self._compiled_for

    def is_loaded(self, device: torch.device) -> bool:
        return self._interpreted or device.index in self._loaded

    def load(self, device: torch.device) -> None:
        """Makes the kernel ready to launch. Raises if it does not compile or fit."""
        if self.is_loaded(device):
            return
        gpu = gpu_of(device)
        compiled = self.compile(gpu)
        with torch.cuda.device(device):
            compiled[1, 1, 1]  # Asking for a launcher loads the binary and checks its size.
            direct = _direct_launcher(compiled, self.signature) if gpu.vendor == "nvidia" else None
        self._loaded[device.index] = direct, *_streams(), compiled

    def __call__(self, programs: int, *args: Any) -> None:
        """Launches on the current stream of the first tensor's device."""
        if self._interpreted:
            self._function[programs,](*self._with_constants(args))
            return
        index = args[0].get_device()
        if index not in self._loaded:
            self.load(args[0].device)
        direct, current_stream, is_only_gpu, compiled = self._loaded[index]
        if not (is_only_gpu or index == torch.cuda.current_device()):
            with torch.cuda.device(index):
                self(programs, *args)
        # If the direct launch fails, Triton's launcher either sets up the CUDA context that a new
        # thread lacks, or raises the error.
        elif programs and (direct is None or direct(programs, current_stream(index), args)):
            compiled[programs, 1, 1](*self._with_constants(args), stream=current_stream(index))

    def _with_constants(self, args: tuple) -> list[Any]:
        values = dict(zip(self._parameters, _as_declared(args), strict=True)) | self._constants
        for name, kind in zip(self._parameters, self._types, strict=False):
            if isinstance(kind, TensorMap):
                values[name] = kind.for_triton(values[name])
        return [values[name] for name in self._function.arg_names]

    def _source(self) -> Any:
        source = private.GluonSource if self._function.is_gluon() else private.TritonSource
        spelled = (
            kind.triton_type if isinstance(kind, TensorMap) else kind for kind in self.signature
        )
        given = dict(zip(self._parameters, spelled, strict=True))
        types = {name: given.get(name, "constexpr") for name in self._function.arg_names}
        aligned = {position: [["tt.divisibility", 16]] for position in _aligned(self._types)}
        return source(self._function, types, self._constants, aligned)


def _target(gpu: Gpu) -> Any:
    if gpu.vendor == "amd":
        return private.TritonTarget("hip", gpu.architecture, gpu.warp_size)
    return private.TritonTarget("cuda", int(gpu.architecture.removeprefix("sm_")), gpu.warp_size)


def _direct_launcher(compiled: Any, signature: Signature) -> DirectLaunch | None:
    """None for a kernel that needs more than a plain launch, as under Triton's own profiler."""
    metadata, function = compiled.metadata, getattr(compiled, "function", None)
    needs = ("global_scratch_size", "profile_scratch_size", "instrumentation_mode")
    if not isinstance(function, int) or any(getattr(metadata, need, 0) for need in needs):
        return None
    return direct_launcher(function, signature, 32 * metadata.num_warps, metadata.shared)


def _as_declared(value: Any) -> Any:
    """Turns bools into integers and named tuples into plain ones, as the signature declares."""
    if isinstance(value, tuple):
        return tuple(map(_as_declared, value))
    return int(value) if isinstance(value, bool) else value


def _spelled(kind: Any) -> Any:
    if isinstance(kind, tuple):
        return tuple(map(_spelled, kind))
    return _POINTER_TYPES.get(kind, kind)


def _aligned(types: Types) -> Iterator[tuple[int, ...]]:
    """The positions of the aligned tensors."""
    for i, kind in enumerate(types):
        if isinstance(kind, tuple):
            yield from ((i, *inner) for inner in _aligned(kind))
        elif isinstance(kind, torch.dtype):
            yield (i,)


@functools.cache
def specialize(
    function: Any,
    types: Types,
    options: tuple[tuple[str, int], ...] = (),
    **constants: Any,
) -> Kernel:
    """The one `Kernel` for these settings, shared by all who ask for them."""
    return Kernel(function, types, options, constants)


def _unpickled(module: str, name: str, *settings: Any) -> Kernel:
    return Kernel(getattr(importlib.import_module(module), name), *settings)


@functools.cache
def _streams() -> tuple[Callable[[int], int], bool]:
    """Looked up once, since asking for the current device on every launch adds up."""
    import triton

    return triton.runtime.driver.active.get_current_stream, torch.cuda.device_count() == 1


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def unaligned(dtype: torch.dtype) -> str:
    """The type of a tensor that may start at any element."""
    return _POINTER_TYPES[dtype]


# Tensors as the kernels need them: dense, and aligned to 16 bytes


def allocate(like: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """`like.new_empty(shape, dtype=dtype)`.

    An eager step allocates some 600 times. This skips the dispatcher, as Inductor's code does.
    """
    if like.is_cuda and like.get_device() == private.current_device():
        return private.empty_strided_cuda(shape, _strides(shape), dtype)
    return like.new_empty(shape, dtype=dtype)


@functools.lru_cache(1024)
def _strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def aligned_contiguous(tensor: Tensor) -> Tensor:
    """The tensor, or a copy that is contiguous and 16-byte aligned."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def aligned_cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`aligned_contiguous(tensor.to(dtype))`, with at most one copy."""
    if tensor.dtype is dtype:
        return aligned_contiguous(tensor)
    return tensor.to(dtype, memory_format=torch.contiguous_format)
