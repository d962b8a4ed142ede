"""The optimiser, its schedule, and the frozen parts that it leaves alone."""

import math
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR

from ocnn._support import suggest
from ocnn.train._config import Config

# Parts are named as in the user's own network, whatever the task has wrapped around it.
_WRAPPERS = re.compile(r"^model\.(body\.)?")


def build_optimizer(model: torch.nn.Module, config: Config) -> torch.optim.Optimizer:
    settings = config.optimizer
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    groups: list[dict[str, Any]] = [{"params": list(model.parameters())}]
    if not settings.decay_norms_and_biases:
        # MinkowskiEngine's biases have two axes.
        spared = {name for name, p in trained.items() if p.dim() < 2 or name.endswith("bias")}
        groups = [
            {"params": [p for name, p in trained.items() if name not in spared]},
            {"params": [p for name, p in trained.items() if name in spared], "weight_decay": 0.0},
        ]
    if settings.name == "sgd":
        return torch.optim.SGD(
            groups, settings.lr, settings.momentum, weight_decay=settings.weight_decay
        )
    # The CPU limits the speed of a step, and the fused optimiser launches fewer kernels. But it
    # takes float16's gradients while they are still scaled, when they cannot be clipped.
    clips_scaled = settings.clip_norm and config.train.precision == "float16"
    optimizer = torch.optim.AdamW(
        groups,
        settings.lr,
        betas=(settings.momentum, 0.999),
        weight_decay=settings.weight_decay,
        fused=(next(model.parameters()).is_cuda and not clips_scaled) or None,
    )
    optimizer.register_load_state_dict_pre_hook(_keep_implementation)
    return optimizer


def _keep_implementation(optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> dict[str, Any]:
    """Keeps a run that is resumed on another device from restoring the old one's `fused`.

    AdamW tells the gradient scaler whether it is fused once, when it is made. Only a fused step
    then accepts what the scaler passes to it.
    """
    fused = optimizer.defaults["fused"]
    return state | {"param_groups": [group | {"fused": fused} for group in state["param_groups"]]}


def build_schedule(optimizer: torch.optim.Optimizer, config: Config, steps: int) -> LambdaLR:
    """A schedule to be advanced after each of the run's `steps`."""
    settings = config.optimizer
    warmup = int(settings.warmup * steps)

    def factor(step: int) -> float:
        if step < warmup:
            return (step + 1) / warmup
        done = min((step - warmup) / (steps - warmup), 1.0)
        epoch = step * config.train.epochs // steps
        return {
            "cosine": (1 + math.cos(math.pi * done)) / 2,
            "poly": (1 - done) ** 0.9,
            "step": 0.1 ** sum(epoch >= milestone for milestone in settings.milestones),
            "constant": 1.0,
        }[settings.schedule]

    return LambdaLR(optimizer, factor)


def freeze(task: nn.Module, patterns: Sequence[str]) -> list[nn.Module]:
    """Stops the training of what the patterns name. Returns the modules among that."""
    named = [*task.named_modules(), *task.named_parameters()][1:]
    frozen: list[nn.Module] = []
    for pattern in patterns:
        parts = [part for name, part in named if _matches(name, pattern)]
        if not parts:
            names = (_WRAPPERS.sub("", name) for name, _ in task.named_parameters())
            outermost = dict.fromkeys(name.partition(".")[0] for name in names)
            raise ValueError(
                f"train.freeze: the network has no part {pattern!r}. {suggest(pattern, outermost)}"
            )
        for part in parts:
            part.requires_grad_(False)
        frozen += (part for part in parts if isinstance(part, nn.Module))
    if patterns and not any(parameter.requires_grad for parameter in task.parameters()):
        raise ValueError("train.freeze leaves nothing to train. Name fewer parts.")
    return frozen


def _matches(name: str, pattern: str) -> bool:
    forms = name, name.removeprefix("model."), _WRAPPERS.sub("", name)
    return any(fnmatchcase(form, pattern) for form in forms)
