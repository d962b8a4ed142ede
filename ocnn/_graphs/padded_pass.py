"""One forward pass of a model on padded arguments, and the backward pass that follows it."""

import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten

from ocnn._graphs.call import Call, is_constant
from ocnn._graphs.checks import Watcher
from ocnn._graphs.inputs import PaddedInputs
from ocnn._graphs.model_state import ModelState
from ocnn._graphs.refusal import NotGraphable

StandIn = Callable[[Tensor], Tensor]


class PaddedPass:
    """Runs `forward` under the checks, with a stand-in for each tensor of the model.

    Stand-ins keep the model's own tensors out of autograd, so that the pass calls none of their
    hooks, and meets no node that belongs to another stream. If they are copies, it also leaves
    running statistics as they were.

    Args:
        tensors: The padded tensors among the arguments, by position.

    Attributes:
        leaves: What `forward` returned, out of its tuples, lists and dicts.
        outputs: The tensors among them.
        stand_ins: For each tensor of the model, the one that the pass used.
        sources: What needs gradients: an argument's position or a tensor of the model, each with
            the tensor that the pass used for it.
    """

    def __init__(
        self,
        model: nn.Module,
        forward: Callable[..., Any],
        call: Call,
        inputs: PaddedInputs,
        tensors: dict[int, Tensor],
        stand_in: StandIn,
    ) -> None:
        self.watcher, (args, kwargs) = Watcher(inputs), inputs.arguments(call, tensors)
        is_autocast = call.autocast is not None
        # A cast that autocast had cached would be missing from the graph.
        autocast = torch.autocast(call.device.type, call.autocast, is_autocast, cache_enabled=False)
        versions = [tensor._version for tensor in tensors.values()]
        with ModelState(model).with_stand_ins(stand_in) as stand_ins:
            state, generators = ModelState(model), _host_generators()
            try:
                with torch.set_grad_enabled(call.with_grad), autocast, self.watcher.watching():
                    result = forward(*args, **kwargs)
                kept_state, kept_generators = state.is_current(), _host_generators() == generators
            finally:
                state.restore()
                random.setstate(generators[0])
                np.random.set_state(generators[1])
        if not kept_state:
            raise NotGraphable("it changes its own attributes, which a replay would not do")
        if not kept_generators:
            raise NotGraphable("it draws random numbers on the host, which a replay would repeat")
        if versions != [tensor._version for tensor in tensors.values()]:
            raise NotGraphable("it edits an argument in place")

        self.leaves, self.structure = tree_flatten(result)
        self.outputs = [leaf for leaf in self.leaves if isinstance(leaf, Tensor)]
        for leaf in self.leaves:
            if not isinstance(leaf, Tensor) and not is_constant(leaf):
                raise NotGraphable(f"it returns a {type(leaf).__name__}")
        self.stand_ins = stand_ins
        candidates: dict[Any, Tensor] = {**tensors, **stand_ins}
        self.sources = {name: t for name, t in candidates.items() if t.requires_grad}

    def sources_of_outputs(self) -> list[set[Any]]:
        """For each output, the keys of `sources` that it depends on."""
        names = {tensor: name for name, tensor in self.sources.items()}
        found = []
        for output in self.outputs:
            leaves = _autograd_leaves(output)
            if not leaves <= names.keys():
                raise NotGraphable("it trains a tensor that is neither an argument nor its own")
            found.append({names[leaf] for leaf in leaves})
        return found

    def gradients(
        self, grads: Sequence[Tensor | None], wanted: Sequence[Any], create_graph: bool = False
    ) -> tuple[Tensor, ...]:
        """Those of the `wanted` sources, given one for each output or None."""
        outputs = [out for out, grad in zip(self.outputs, grads, strict=True) if grad is not None]
        given = [grad for grad in grads if grad is not None]
        device_type = outputs[0].device.type
        # In this thread, since it is the one that is known to be capturing.
        with (
            torch.autograd.set_multithreading_enabled(False),
            torch.autocast(device_type, enabled=False),
        ):
            sources = [self.sources[name] for name in wanted]
            return torch.autograd.grad(
                outputs, sources, given, None, create_graph, allow_unused=True
            )


def _host_generators() -> tuple[Any, Any]:
    """The states of Python's and NumPy's global generators, in a form that can be compared."""
    name, keys, *rest = np.random.get_state()
    return random.getstate(), (name, np.asarray(keys).tolist(), *rest)


def _autograd_leaves(output: Tensor) -> set[Tensor]:
    """The leaves of an output's autograd graph, in which only our own functions may be custom."""
    if not output.requires_grad:
        return set()
    leaves, seen, waiting = set(), set(), [torch.autograd.graph.get_gradient_edge(output).node]
    while waiting:
        if (node := waiting.pop()) is None or node in seen:
            continue
        seen.add(node)
        waiting += [earlier for earlier, _ in node.next_functions]  # type: ignore[misc]
        function = getattr(node, "_forward_cls", None)
        if function and not function.__module__.startswith("ocnn."):
            raise NotGraphable(f"{function.__name__} has a backward pass that may combine rows")
        if hasattr(node, "variable"):
            leaves.add(node.variable)
    return leaves
