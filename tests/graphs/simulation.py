"""Graphs without a GPU: a tape of the operators and the kernel launches that ran in a capture.

Like a real graph, the tape runs no Python again. It freezes every number, shape and address, it
refuses a wait for the device and a draw, and recording it changes no tensor that existed before.
`switch_on` puts it in the place of CUDA.
"""

import contextlib
import threading

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from ocnn._backends.torch_backend import TorchBackend
from ocnn._graphs import recorder
from ocnn._runtime import Kernel, is_padding_active
from ocnn.nn import octree_interp

_FORBIDDEN = {
    torch.Tag.data_dependent_output,
    torch.Tag.nondeterministic_seeded,
}
_local = threading.local()


def _tensors(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


class Tape(TorchDispatchMode):
    def __init__(self, saved):
        super().__init__()
        self.entries, self._saved = [], saved

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not _FORBIDDEN.isdisjoint(operator.tags):
            raise RuntimeError(f"{operator} is not permitted in a capture")
        if operator.is_view or torch.Tag.inplace_view in operator.tags:
            return operator(*args, **(kwargs or {}))
        return self.note(operator, args, kwargs or {})

    def note(self, function, args, kwargs):
        with _disable_current_modes():
            for tensor in _tensors((args, kwargs)):
                storage = tensor.untyped_storage()
                if storage.data_ptr() not in self._saved:
                    self._saved[storage.data_ptr()] = storage, storage.clone()
            result = function(*args, **kwargs)
            frozen = tree_map_only(torch.Tensor, lambda t: t.data, (args, kwargs, result))
        self.entries.append((function, *frozen))
        return result

    def replay(self):
        with (
            torch._C.DisableTorchFunction(),
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast("cpu", enabled=False),
        ):
            for function, args, kwargs, result in self.entries:
                new = _tensors(function(*args, **kwargs))
                for old, fresh in zip(_tensors(result), new, strict=True):
                    assert old.shape == fresh.shape, f"on the tape, {function} changes its shape"
                    if old.data_ptr() != fresh.data_ptr():
                        old.copy_(fresh)


class TapeRecorder:
    device_type = "cpu"

    def __init__(self, device):
        pass

    may_be_needed = staticmethod(lambda: True)
    why_not = staticmethod(lambda device: None)
    new_memory = staticmethod(object)
    rehearsal = staticmethod(contextlib.nullcontext)

    def record(self, functions, memory):
        saved, tapes = {}, []
        try:
            for function in functions:
                tapes.append(Tape(saved))
                _local.tape = tapes[-1]
                with tapes[-1]:
                    function()
        finally:
            _local.tape = None
            for storage, before in saved.values():
                storage.copy_(before)
        return [tape.replay for tape in tapes]


def _gathered(x, kernel_map):
    table = kernel_map.table.long()
    return x[table.clamp(min=0)].where(table[..., None] >= 0, 0)


def _convolve(self, x, weights, bias, kernel_map, transposed):
    dtype, wide = x.dtype, torch.promote_types(x.dtype, torch.float32)
    x, weights, table = x.to(wide), weights.to(wide), kernel_map.table.long()
    if transposed:
        taps = (
            x[:, None] * weights[:, 0]
            if self.depthwise
            else torch.einsum("no,kio->nki", x, weights)
        )
        y = x.new_zeros(kernel_map.spec.sources + 1, taps.shape[2])
        y = y.index_add_(0, table.flatten() + 1, taps.flatten(0, 1))[1:]
    elif self.depthwise:
        y = (_gathered(x, kernel_map) * weights[:, 0]).sum(1)
    else:
        y = _gathered(x, kernel_map).flatten(1) @ weights.flatten(0, 1)
    return (y.clone() if bias is None else y + bias).to(dtype)


def _weight_grad(self, x, grad, kernel_map):
    wide = torch.promote_types(x.dtype, torch.float32)
    gathered = _gathered(x.to(wide), kernel_map)
    grad = grad.to(wide).where((kernel_map.table >= 0).any(1, keepdim=True), 0)
    if self.depthwise:
        return (gathered * grad[:, None]).sum(0)[:, None]
    return torch.einsum("nki,no->kio", gathered, grad)


def switch_on(setattr=setattr):
    """With pytest, pass `monkeypatch.setattr`."""

    def in_captures(static, usual):
        """The CPU's convolution lists its pairs, whose number depends on the data."""

        def method(*args):
            if not is_padding_active():
                return usual(*args)
            with torch.autocast("cpu", enabled=False):
                return static(*args)

        return method

    def launch(*args):
        tape = getattr(_local, "tape", None)
        return usual_launch(*args) if tape is None else tape.note(usual_launch, args, {})

    usual_launch = Kernel.__call__
    setattr(Kernel, "__call__", launch)
    setattr(TorchBackend, "convolve", in_captures(_convolve, TorchBackend.convolve))
    setattr(TorchBackend, "weight_grad", in_captures(_weight_grad, TorchBackend.weight_grad))
    setattr(octree_interp, "host_can_check", lambda pts: not is_padding_active())
    setattr(recorder, "Recorder", TapeRecorder)
