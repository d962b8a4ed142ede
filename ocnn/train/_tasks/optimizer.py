"""The optimiser and its schedule."""

import math
from typing import Any

import torch
from torch.optim.lr_scheduler import LambdaLR

from ocnn.train._config import Config, OptimizerConfig


def build_optimizer(model: torch.nn.Module, settings: OptimizerConfig) -> torch.optim.Optimizer:
    parameters = list(model.parameters())
    if settings.name == "sgd":
        return torch.optim.SGD(
            parameters, settings.lr, settings.momentum, weight_decay=settings.weight_decay
        )
    optimizer = torch.optim.AdamW(
        parameters,
        settings.lr,
        betas=(settings.momentum, 0.999),
        weight_decay=settings.weight_decay,
        # The CPU limits the speed of a step, and the fused optimiser launches fewer kernels.
        fused=parameters[0].is_cuda or None,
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
