"""Runs one case on whichever ocnn is imported, and collects all that can be compared."""

import copy
from typing import Any

import torch
from torch import Tensor

from tools.compare_with_2x.cases import Case, Scene

# Under each of "initial", "state", "outputs" and "gradients": tensors by name, in order.
Observation = dict[str, dict[str, Tensor]]


def observe(case: Case, state: dict[str, Tensor] | None = None) -> Observation:
    """Loads `state` strictly or, without one, makes one up; then evaluates and trains once."""
    torch.set_default_dtype(case.dtype)
    torch.manual_seed(0)
    function = case.make()
    layer = function if isinstance(function, torch.nn.Module) else torch.nn.Module()
    initial = copy.deepcopy(layer.state_dict())
    if state is None:
        # Fresh norms and biases are all ones or zeros, which would hide a mix-up among them.
        state = {name: _perturbed(value) for name, value in initial.items()}
    layer.load_state_dict(state, strict=True)

    layer.eval()
    with torch.no_grad():
        outputs = _tensors("eval", function(*case.arguments(Scene(case.nempty))))
    layer.train()
    scene = Scene(case.nempty)
    torch.manual_seed(1)
    trained = _tensors("train", function(*case.arguments(scene)))
    losses = [(y * scene.noise(*y.shape)).sum() for y in trained.values() if y.requires_grad]
    if losses:
        torch.stack(losses).sum().backward()
    outputs |= trained | dict(layer.named_buffers())

    leaves = dict(layer.named_parameters()) | _tensors("input", scene.leaves)
    gradients = {n: torch.zeros_like(x) if x.grad is None else x.grad for n, x in leaves.items()}
    outputs = {name: value.detach() for name, value in outputs.items()}
    return {"initial": initial, "state": state, "outputs": outputs, "gradients": gradients}


def _perturbed(value: Tensor) -> Tensor:
    if not value.is_floating_point() or value.min() != value.max():
        return value
    return value + 0.2 * (torch.rand_like(value) - 0.5)


def _tensors(name: str, value: Any) -> dict[str, Tensor]:
    if isinstance(value, Tensor):
        return {name: value}
    if isinstance(value, list | tuple):
        value = dict(enumerate(value))
    elif not isinstance(value, dict):  # An octree.
        value = {"keys": value.keys, "children": value.children}
    found: dict[str, Tensor] = {}
    for key, item in value.items():
        found |= _tensors(f"{name}.{key}", item)
    return found
