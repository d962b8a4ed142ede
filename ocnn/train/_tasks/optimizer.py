"""The optimiser and its schedule."""

import math
from typing import Any

import torch
from torch.optim.lr_scheduler import LambdaLR

from ocnn.train._config import Config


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
