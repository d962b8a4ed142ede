"""A model's forward and backward pass as two graphs, for one kind of call and one size of room."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.utils._pytree import tree_unflatten

from ocnn._graphs.call import Call
from ocnn._graphs.capacity import extent_of
from ocnn._graphs.inputs import PaddedInputs
from ocnn._graphs.model_state import ModelState
from ocnn._graphs.padded_pass import PaddedPass, StandIn
from ocnn._graphs.recorder import Recorder
from ocnn._graphs.refusal import NotGraphable
from ocnn._ops import copier_of
from ocnn._tuner import shared_tuner


class BadBatch(Exception):
    """This batch is no good for checking a model on. Another may be."""


class Capture:
    """Checks the model on one call, and captures it. Neither changes the model.

    Attributes:
        positions: Those of the arguments that get gradients.
        parameters: The tensors of the model that get gradients.
        random_state: That of the generator before the last `start`, if the model draws from it.
        has_graphs: False once it is released. `backward_anew` still works then.
    """

    def __init__(
        self,
        model: nn.Module,
        forward: Callable[..., Any],
        call: Call,
        capacities: list[int],
        recorder: Recorder,
    ) -> None:
        self._model, self._forward = model, forward
        self._inputs = PaddedInputs(call, capacities)
        with shared_tuner.rehearsal(), recorder.rehearsal():
            self._rehearse(call)
        self._before: list[Tensor] = []
        self._outputs: list[Tensor] = []
        self._argument_grads: Sequence[Tensor] = ()
        self._copy_parameter_grads: Callable[[], list[Tensor]] = list
        passes: list[PaddedPass] = []

        def forward_pass() -> None:
            self._before = _copies(self._written)
            passes[:] = [self._run_on_buffers(call, _alias)]
            self._outputs = [output.detach() for output in passes[0].outputs]

        def backward_pass() -> None:
            grads = passes[0].gradients(self._grad_tensors(), self._wanted)
            self._argument_grads = grads[: len(self.positions)]
            if self.parameters:
                self._copy_parameter_grads = copier_of(grads[len(self.positions) :])

        if self._wanted:
            self._replay_forward, self._replay_backward = recorder.record(
                forward_pass, backward_pass
            )
        else:
            (self._replay_forward,) = recorder.record(forward_pass)
        self.state, self.has_graphs = ModelState(model), True
        self.random_state: Tensor | None = None
        self._revision = shared_tuner.revision

    def release(self) -> None:
        """Frees the graphs' memory, although an old loss may still refer to this capture."""
        self.has_graphs = False
        self._before, self._outputs, self._argument_grads = [], [], ()
        self._copy_parameter_grads = list
        self._grad_buffers.clear()
        self._replay_forward = self._replay_backward = lambda: None

    @property
    def needs_grad(self) -> bool:
        return bool(self._wanted)

    def has_latest_kernels(self) -> bool:
        """False once faster kernels may have been compiled or found."""
        shared_tuner.keep_up()
        return self._revision == shared_tuner.revision

    def serves(self, call: Call) -> bool:
        """False if a norm would have a single row, so that the eager model can say so."""
        return all(call.counts[slot] >= 2 for slot in self._slots_of_two_rows)

    def start(self, call: Call) -> bool:
        """Replays the forward graph. If the model has changed since, undoes that and returns False.

        Comparing the model takes as long as a small inference, so it is done while the GPU works.
        """
        if not self.state.has_same_memory():
            return False
        generator = generator_of(call.device)
        self.random_state = generator.get_state() if self._draws_random_numbers else None
        self._inputs.load(call)
        self._replay_forward()
        if self.state.has_same_structure():
            return True
        for tensor, before in zip(self._written, self._before, strict=True):
            if not torch.equal(tensor, before):
                tensor.data.copy_(before)
        if self.random_state is not None:
            generator.set_state(self.random_state)
        return False

    def outputs(self, call: Call) -> list[Tensor]:
        """Those of the call that was started last, as new tensors of their true length."""
        return [output.clone() for output in self._true_parts(self._outputs, call)]

    def result(self, outputs: Sequence[Tensor]) -> Any:
        """The outputs in the containers that the model returns them in."""
        leaves = list(self._constants)
        for position, output in zip(self._output_positions, outputs, strict=True):
            leaves[position] = output
        return tree_unflatten(leaves, self._structure)

    def backward(self, call: Call, grads: Sequence[Tensor | None]) -> list[Tensor | None]:
        """New gradients for `positions` and `parameters`. It must directly follow `start`."""
        for buffer, grad in zip(self._grad_buffers, grads, strict=True):
            if buffer is not None:
                buffer.load(grad)
        self._replay_backward()
        found = [grad.clone() for grad in self._true_gradients(self._argument_grads, call)]
        return self._unless_unused(found + self._copy_parameter_grads(), grads)

    def backward_anew(self, call: Call, grads: Sequence[Tensor | None]) -> list[Tensor | None]:
        """`backward` without the graphs, from a new forward pass. It can be differentiated.

        The pass is padded as the graph's was, so that dropout draws the same masks.
        """
        create_graph, capacities = torch.is_grad_enabled(), self._inputs.capacities
        with torch.enable_grad():
            tensors = {
                i: _padded(tensor, extent.rows(capacities))
                if (extent := call.extents.get(i))
                else tensor.clone()
                for i, tensor in call.tensors.items()
            }
            inputs = PaddedInputs(call, capacities)
            run = PaddedPass(self._model, self._forward, call, inputs, tensors, torch.clone)
        padded = [
            grad if grad is None or extent is None else _padded(grad, extent.rows(capacities))
            for grad, extent in zip(grads, self._extents, strict=True)
        ]
        found = run.gradients(padded, self._wanted, create_graph)
        return list(self._true_gradients(found, call))

    def _rehearse(self, call: Call) -> None:
        """Runs both passes on copies of the model's tensors, to learn their inputs and outputs."""
        run = self._run_on_buffers(call, lambda tensor: _alias(tensor.detach().clone(), tensor))
        self._slots_of_two_rows = run.watcher.slots_of_two_rows
        self._draws_random_numbers = run.watcher.draws_random_numbers
        # Our kernels update running statistics without counting that as an edit.
        self._written = [
            tensor.detach()
            for tensor, stand_in in run.stand_ins.items()
            if not isinstance(tensor, nn.Parameter) or stand_in._version
            if tensor.device == call.device and tensor.layout == torch.strided
        ]
        self._structure = run.structure
        self._constants = [None if isinstance(leaf, Tensor) else leaf for leaf in run.leaves]
        self._output_positions = [
            i for i, leaf in enumerate(run.leaves) if isinstance(leaf, Tensor)
        ]
        capacities = self._inputs.capacities
        self._extents = [
            extent_of(out.shape[0], capacities) if out.dim() else None for out in run.outputs
        ]

        self._sources = run.sources_of_outputs() if call.with_grad else [set() for _ in run.outputs]
        self.differentiable = [bool(sources) for sources in self._sources]
        used = set().union(*self._sources)
        self._wanted = [name for name in run.sources if name in used]
        self.positions = [name for name in self._wanted if isinstance(name, int)]
        self.parameters = self._wanted[len(self.positions) :]
        self._grad_buffers = [
            self._inputs.buffer(out, extent) if sources else None
            for out, extent, sources in zip(run.outputs, self._extents, self._sources, strict=True)
        ]
        if not self._wanted:
            return
        # From gradients of zero, anything else can only come from zero times a NaN or an infinity.
        grads = self._true_gradients(run.gradients(self._grad_tensors(), self._wanted), call)
        if any(grad.any() for grad in grads):
            if not all(out.isfinite().all() for out in self._true_parts(run.outputs, call)):
                raise BadBatch
            raise NotGraphable("a row of zeros gives it a NaN gradient, as x / x.norm() would")

    def _run_on_buffers(self, call: Call, stand_in: StandIn) -> PaddedPass:
        tensors = {
            position: _alias(buffer.tensor, call.leaves[position])
            for position, buffer in self._inputs.tensors.items()
        }
        return PaddedPass(self._model, self._forward, call, self._inputs, tensors, stand_in)

    def _grad_tensors(self) -> list[Tensor | None]:
        return [None if buffer is None else buffer.tensor for buffer in self._grad_buffers]

    def _true_parts(self, outputs: Sequence[Tensor], call: Call) -> list[Tensor]:
        return [
            output if extent is None else output[: extent.rows(call.counts)]
            for output, extent in zip(outputs, self._extents, strict=True)
        ]

    def _true_gradients(self, grads: Sequence[Tensor], call: Call) -> list[Tensor]:
        found = list(grads)
        for index, position in enumerate(self.positions):
            if position in call.extents and found[index] is not None:
                found[index] = found[index][: call.leaves[position].shape[0]]
        return found

    def _unless_unused(
        self, found: Sequence[Tensor], grads: Sequence[Tensor | None]
    ) -> list[Tensor | None]:
        """What only feeds outputs that the loss ignores gets None, and so no weight decay."""
        reached = [s for s, grad in zip(self._sources, grads, strict=True) if grad is not None]
        if len(reached) == sum(self.differentiable):
            return list(found)
        used = set().union(*reached)
        return [
            grad if name in used else None for name, grad in zip(self._wanted, found, strict=True)
        ]


def generator_of(device: torch.device) -> torch.Generator:
    is_gpu = device.type == "cuda"
    return torch.cuda.default_generators[device.index] if is_gpu else torch.default_generator


def _copies(tensors: list[Tensor]) -> list[Tensor]:
    """With one launch for each dtype."""
    copies = list(map(torch.empty_like, tensors))
    for dtype in {tensor.dtype for tensor in tensors}:
        targets, sources = ([t for t in side if t.dtype == dtype] for side in (copies, tensors))
        torch._foreach_copy_(targets, sources)
    return copies


def _alias(tensor: Tensor, like: Tensor | None = None) -> Tensor:
    """A new leaf on the same memory, which needs gradients if `like` does."""
    like = tensor if like is None else like
    if isinstance(like, nn.Parameter):
        return nn.Parameter(tensor.detach(), like.requires_grad)
    return tensor.detach().requires_grad_(like.requires_grad)


def _padded(tensor: Tensor, rows: int) -> Tensor:
    return pad(tensor, (0, 0) * (tensor.dim() - 1) + (0, rows - tensor.shape[0]))
