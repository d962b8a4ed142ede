"""Noticing that a network has diverged, before it is saved or its scores become labels."""

import torch
from torch import nn


class NotFiniteError(FloatingPointError, ValueError):
    """Weights or scores are NaN or infinite: divergence in training, a bad model in prediction."""


def diverged(symptom: str, epoch: int) -> NotFiniteError:
    """The error that ends a run in `epoch`, which counts from 0."""
    return NotFiniteError(
        f"{symptom} in epoch {epoch + 1}: training diverged, and this epoch was not saved. "
        "Set train.precision=float32, or start a run with a lower optimizer.lr in a new output."
    )


def has_finite_weights(network: nn.Module) -> bool:
    """Checks the parameters and the running statistics. Other buffers may be masks of -inf."""
    tensors: list[torch.Tensor] = list(network.parameters())
    tensors += [b for name, b in network.named_buffers() if name.endswith(("_mean", "_var"))]
    return not tensors or bool(torch.stack([t.isfinite().all() for t in tensors]).all())


def check_scores(scores: torch.Tensor) -> torch.Tensor:
    """Returns `scores` if all are finite. The argmax of NaN would be the first class."""
    if not scores.isfinite().all():
        raise NotFiniteError(
            "The network's scores are not finite, so they give no result. If its training "
            "diverged, train again with a lower optimizer.lr. If float16 overflowed, use the CPU "
            "or train.precision=float32."
        )
    return scores
