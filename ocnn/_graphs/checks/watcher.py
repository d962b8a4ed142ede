"""Intercepts a model's calls of PyTorch, at the level of functions and at that of operators."""

import contextlib
import inspect
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ocnn._fusion import padded_batch_norm
from ocnn._graphs.capacity import extent_of
from ocnn._graphs.checks import operators
from ocnn._graphs.checks.row_count import USES_ROW_COUNT, RowCount
from ocnn._graphs.inputs import PaddedInputs
from ocnn._graphs.narrow_linear import is_narrow_linear
from ocnn._graphs.refusal import NotGraphable
from ocnn._ops import convolve_rows
from ocnn._runtime import Mode, current_mode, padded_rows

# Code that knows of padding, and so is not checked. Our models and blocks are checked like others.
_TRUSTED = ("ocnn._", "ocnn.nn.", "ocnn.octree.")
_NOT_FOR_PADDING = (
    *("ocnn.nn.octree_align", "ocnn.nn.kernels._table_api", "ocnn.octree.points"),
    *("ocnn._voxels", "ocnn._ops.groups"),
)

_TAKE_SIZES = {
    *("broadcast_to", "expand", "reshape", "unflatten", "view"),
    *("empty", "full", "ones", "rand", "randn", "zeros"),
    *("new_empty", "new_full", "new_ones", "new_zeros"),
}
_COUNT_ROWS = ("__len__", "nbytes", "numel")
_BYPASS_OPERATORS = ("__cuda_array_interface__", "__dlpack__", "data_ptr", "untyped_storage")
_CHECKPOINTS = "it uses checkpointing, or other hooks on saved tensors"
_BATCH_NORM = inspect.signature(functional.batch_norm)


class Watcher:
    """Checks one forward pass, and gives its batch norms the true counts of rows.

    It also sends narrow linear layers to our kernels.

    Attributes:
        slots_of_two_rows: The counts that must be at least two for the pass to equal an eager one.
        draws_random_numbers: Whether it used the GPU's generator.
    """

    def __init__(self, inputs: PaddedInputs) -> None:
        self._inputs = inputs
        self._counts: dict[int, Tensor] = {}
        # Within a function: whether its operators are exempt from the checks.
        self._is_trusted: bool | None = None
        self.slots_of_two_rows: set[int] = set()
        self.draws_random_numbers = self.converted_row_count = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        # A checkpoint would run its forward pass again unwatched.
        no_checkpoints = torch.autograd.graph.disable_saved_tensors_hooks(_CHECKPOINTS)
        try:
            with padded_rows(self._true_rows), no_checkpoints, _Functions(self), _Operators(self):
                yield
        except RuntimeError as error:
            if _CHECKPOINTS in str(error):
                raise NotGraphable(_CHECKPOINTS) from None
            raise
        if self.converted_row_count:
            raise NotGraphable(USES_ROW_COUNT)

    def assume_two_rows(self, rows: int) -> None:
        if extent := extent_of(rows, self._inputs.capacities):
            self.slots_of_two_rows.add(extent.slot)

    def on_function(self, function: Any, args: tuple, kwargs: dict, caller: FrameType) -> Any:
        is_trusted = _is_trusted(caller)
        if function is functional.batch_norm and self._has_padding(args[0]) and args[0].dim() == 2:
            with self._running(is_trusted=True):
                return self._batch_norm(*args, **kwargs)
        if function is functional.linear and not kwargs and self._has_padding(args[0]):
            with self._running(is_trusted=True):
                if not self._has_padding(args[1]) and is_narrow_linear(*args):
                    return convolve_rows(*args)
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        if is_trusted or self._takes_true_rows(name, args):
            with self._running(is_trusted=True):
                return function(*args, **kwargs)

        has_counts = any(isinstance(leaf, RowCount) for leaf in tree_leaves((args, kwargs)))
        if name not in _TAKE_SIZES if has_counts else self.converted_row_count:
            raise NotGraphable(USES_ROW_COUNT)
        if name in ("register_hook", "retain_grad"):
            raise NotGraphable("it puts a hook on a tensor, which a replay would not call")
        with self._running(is_trusted=False):
            result = function(*args, **kwargs)
        self.converted_row_count = False
        return self._hide_rows(name, result) if args and self._has_padding(args[0]) else result

    def on_operator(self, op: Any, args: tuple, kwargs: dict, caller: FrameType) -> Any:
        is_trusted = _is_trusted(caller) if self._is_trusted is None else self._is_trusted
        self.draws_random_numbers |= torch.Tag.nondeterministic_seeded in op.tags
        self._check_devices(op, args, kwargs, is_trusted)
        if is_trusted:
            return op(*args, **kwargs)
        if self._is_trusted is None and operators.name_of(op) != "detach":
            raise NotGraphable("it calls compiled code, which may count or combine rows")
        operators.check_operands(op, args, kwargs, self._is_padded)
        results = op(*args, **kwargs)
        operators.check_results(op, (args, kwargs), results, self._is_padded)
        device = self._inputs.counts.device
        if any(t.device != device and t.numel() for t in operators.tensors_in(results)):
            raise NotGraphable(f"it makes a tensor that is not on {device}")
        return results

    def _check_devices(self, op: Any, args: tuple, kwargs: dict, is_trusted: bool) -> None:
        tensors = operators.tensors_in((args, kwargs))
        on_gpu = any(tensor.is_cuda for tensor in tensors)
        if (on_gpu or not is_trusted) and operators.waits_for_gpu(op, args, kwargs):
            raise NotGraphable("it reads a value from the GPU, as .item() or a boolean index does")
        # Our own code may compute on the host, and copies its constants before the capture.
        stays_on_host = not on_gpu and torch.device(kwargs.get("device") or "cpu").type == "cpu"
        if is_trusted and (stays_on_host or current_mode() is not Mode.CAPTURED):
            return
        is_from_list = not is_trusted and operators.name_of(op) == "lift_fresh"
        if is_from_list or any(t.device != self._inputs.counts.device for t in tensors):
            raise NotGraphable("it uses a tensor from the host, whose value a graph would freeze")

    def _batch_norm(self, *args: Any, **kwargs: Any) -> Tensor:
        bound = _BATCH_NORM.bind(*args, **kwargs)
        bound.apply_defaults()
        x, mean, variance, weight, bias, training, momentum, eps = bound.args
        if not training:
            return functional.batch_norm(*args, **kwargs)
        count: Any = self._true_rows(x.shape[0])
        return padded_batch_norm(x, count, (mean, variance), (weight, bias), momentum, eps)

    def _true_rows(self, rows: int) -> Tensor | None:
        extent = extent_of(rows, self._inputs.capacities)
        if extent is not None and rows not in self._counts:
            self.assume_two_rows(rows)  # Batch norm refuses a single row.
            count = self._inputs.counts[extent.slot]
            self._counts[rows] = count if extent.factor == 1 else count * extent.factor
        return self._counts.get(rows)

    def _takes_true_rows(self, name: str, args: tuple) -> bool:
        """Whether this is `x[octree.leaf_of_point]`, an index that is known to name true rows."""
        _, buffer = self._inputs.signals.get("leaf_of_point", (None, None))
        return name == "__getitem__" and buffer is not None and args[1] is buffer.tensor

    def _hide_rows(self, name: str, result: Any) -> Any:
        """The answer to a question about a padded tensor, without the number of its rows."""
        if name in _COUNT_ROWS:
            raise NotGraphable(USES_ROW_COUNT)
        if name in _BYPASS_OPERATORS:
            raise NotGraphable("it hands rows to a kernel of its own, which may combine them")
        if name not in ("shape", "size"):
            return result
        if isinstance(result, int):
            return RowCount(result, self) if self._is_padded(result) else result
        return RowCount(result[0], self), *result[1:]

    def _is_padded(self, size: int) -> bool:
        return extent_of(size, self._inputs.capacities) is not None

    def _has_padding(self, value: Any) -> bool:
        return isinstance(value, Tensor) and value.dim() > 0 and self._is_padded(value.shape[0])

    @contextlib.contextmanager
    def _running(self, is_trusted: bool) -> Iterator[None]:
        outer, self._is_trusted = self._is_trusted, is_trusted
        try:
            yield
        finally:
            self._is_trusted = outer


def _is_trusted(frame: FrameType) -> bool:
    """Whether the nearest caller outside PyTorch and Triton is code that knows of padding."""
    module = frame.f_globals.get("__name__", "")
    while module.partition(".")[0] in ("torch", "triton") and frame.f_back is not None:
        frame = frame.f_back
        module = frame.f_globals.get("__name__", "")
    if module.startswith(_NOT_FOR_PADDING):
        raise NotGraphable(f"it calls {frame.f_code.co_name}, which does not allow for padding")
    # Outermost is the frame that called the model, and a model made of PyTorch's layers alone
    # has no other.
    return module.startswith(_TRUSTED) and module != "ocnn._graphs.padded_pass"


class _Functions(TorchFunctionMode):
    def __init__(self, watcher: Watcher) -> None:
        super().__init__()
        self._watcher = watcher

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._watcher.on_function(func, args, kwargs or {}, sys._getframe(1))


class _Operators(TorchDispatchMode):
    def __init__(self, watcher: Watcher) -> None:
        super().__init__()
        self._watcher = watcher

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            return self._watcher.on_operator(func, args, kwargs or {}, sys._getframe(1))
