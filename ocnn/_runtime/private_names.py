"""Every private name of PyTorch and Triton that ocnn uses.

Any release may rename one, so none is looked up before its first use. A name that is gone then
breaks only the feature that needs it, and never `import ocnn`. Other modules know this one as
`private`, and read `private.name` only inside functions. `tests/test_private_names.py` checks each.
"""

import functools
import operator
import pkgutil
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

# Attributes of modules. All but the last two are keys of a module's `__dict__`.
CHILDREN, PARAMETERS, BUFFERS = "_modules", "_parameters", "_buffers"
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
hooks_in = operator.itemgetter(*_HOOKS)
CALL_OVERRIDE = "_compiled_call_impl"  # A module that has one calls it, and not `USUAL_CALL`.
USUAL_CALL = "_call_impl"
COMPILED_ORIGINAL = "_orig_mod"  # The module within a result of `torch.compile`.

# Attributes of Triton's objects.
MAKE_IR = "make_ir"  # The method by which the compiler asks a source for its code.
OLD_REINTERPRET = "_reinterpret"  # A method of Gluon's shared memory, which later became public.

_PATHS = {
    # Operators
    "assert_async": "torch:_assert_async",
    "check": "torch:_check",
    "foreach_copy_": "torch:_foreach_copy_",
    "foreach_lerp_": "torch:_foreach_lerp_",
    "foreach_mul": "torch:_foreach_mul",
    "foreach_zero_": "torch:_foreach_zero_",
    # CUDA
    "begin_allocating_to_pool": "torch._C:_cuda_beginAllocateCurrentThreadToPool",
    "end_allocating_to_pool": "torch._C:_cuda_endAllocateToPool",
    "release_pool": "torch._C:_cuda_releasePool",
    "current_device": "torch._C:_cuda_getDevice",
    "current_raw_stream": "torch._C:_cuda_getCurrentRawStream",
    "empty_strided_cuda": "torch._C:_dynamo.guards._empty_strided_cuda",
    "sleep_on_gpu": "torch.cuda:_sleep",
    # Transforms and tracing
    "are_transforms_active": "torch._C:_are_functorch_transforms_active",
    "is_legacy_batched": "torch._C:_functorch.is_legacy_batchedtensor",
    "is_wrapped_by_transform": "torch._C:_functorch.is_functorch_wrapped_tensor",
    "without_transforms": "torch._functorch.pyfunctorch:temporarily_clear_interpreter_stack",
    "get_tracing_state": "torch._C:_get_tracing_state",
    "set_tracing_state": "torch._C:_set_tracing_state",
    # Autograd
    "FunctionBase": "torch.autograd.function:_SingleLevelFunction",
    "is_graph_kept": "torch._C:_autograd._get_current_graph_task_keep_graph",
    "preserving_version": "torch.autograd:_unsafe_preserve_version_counter",
    "saved_tensors_hooks": "torch._C:_autograd._top_saved_tensors_default_hooks",
    "version_getter": "torch:Tensor._version.__get__",
    "InferenceMode": "torch._C:_InferenceMode",
    # Function modes and dispatch modes
    "count_function_modes": "torch._C:_len_torch_function_stack",
    "function_mode_at": "torch._C:_get_function_stack_at",
    "pop_function_mode": "torch._C:_pop_torch_function_stack",
    "push_function_mode": "torch._C:_push_on_torch_function_stack",
    "DeviceMode": "torch.utils._device:DeviceContext",
    "DisableTorchFunction": "torch._C:DisableTorchFunction",
    "count_dispatch_modes": "torch._C:_len_torch_dispatch_stack",
    "without_dispatch_modes": "torch.utils._python_dispatch:_disable_current_modes",
    "DisableTorchDispatch": "torch._C:_DisableTorchDispatch",
    # Tensors without memory
    "DispatchKeySet": "torch._C:DispatchKeySet",
    "ExcludeDispatchKeys": "torch._C:_ExcludeDispatchKeyGuard",
    "parse_dispatch_key": "torch._C:_parse_dispatch_key",
    "make_wrapper_subclass": "torch:Tensor._make_wrapper_subclass",
    "forbid_data_ptr": "torch._C:_set_throw_on_mutable_data_ptr",
    "use_count": "torch:Tensor._use_count",
    "swap_tensor_impl": "torch._C:_swap_tensor_impl",
    # The compiler
    "FrameAction": "torch._C:_dynamo.eval_frame._FrameAction",
    "FrameStrategy": "torch._C:_dynamo.eval_frame._FrameExecStrategy",
    "set_frame_strategy": "torch._C:_dynamo.eval_frame.set_code_exec_strategy",
    "TensorGuards": "torch._C:_dynamo.guards.TensorGuards",
    # Modules
    "BatchNormBase": "torch.nn.modules.batchnorm:_BatchNorm",
    # Triton
    "GluonSource": "triton.experimental.gluon._runtime:GluonASTSource",
    "TritonSource": "triton.compiler:ASTSource",
    "TritonTarget": "triton.backends.compiler:GPUTarget",
}


def version_of(tensor: Tensor) -> int:
    """How often it was edited in place. Raises RuntimeError for an inference tensor."""
    return tensor._version


def versions_of(tensors: Iterable[Tensor]) -> list[int]:
    return [tensor._version for tensor in tensors]


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that it is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def children_of(module: nn.Module) -> dict[str, Any]:
    """Unlike `named_children`, it has those that are None, and those that occur twice."""
    return module._modules


def _dual_level() -> Callable[[], int]:
    """Tells the level of forward-mode autograd, which is -1 outside it. It runs no Python."""
    return functools.partial(getattr, torch.autograd.forward_ad, "_current_level")


def _global_hooks() -> tuple[dict, ...]:
    """The dicts of the hooks that are registered for all modules."""
    return tuple(_find(f"torch.nn.modules.module:_global{name}") for name in _HOOKS)


def _call_uncompiled() -> Callable[..., Any]:
    """Calls a function outside `torch.compile`'s graph. Making it imports the compiler."""
    return torch.compiler.disable(lambda function, /, *args, **kwargs: function(*args, **kwargs))


_MAKERS: dict[str, Callable[[], Any]] = {
    "dual_level": _dual_level,
    "global_hooks": _global_hooks,
    "call_uncompiled": _call_uncompiled,
}


def __getattr__(name: str) -> Any:
    """Python calls this only until the module has the name, so later uses cost nothing more."""
    if name not in _PATHS and name not in _MAKERS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = _find(_PATHS[name]) if name in _PATHS else _MAKERS[name]()
    return value


def _find(path: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (AttributeError, ImportError) as error:
        raise ImportError(
            f"ocnn needs {path.replace(':', '.')}, which is missing with PyTorch "
            f"{torch.__version__}. Upgrade ocnn, or install the versions of its constraints.txt."
        ) from error
