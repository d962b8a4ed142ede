"""Losses over class indices, of which some may be IGNORED. None of them waits for the GPU."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ocnn.train._data import IGNORED


def cross_entropy(logits: Tensor, truth: Tensor, weights: Tensor, smoothing: float) -> Tensor:
    """The mean over the rows that are not ignored, each weighted by its class."""
    losses = F.cross_entropy(
        logits, truth, weights, ignore_index=IGNORED, reduction="none", label_smoothing=smoothing
    )
    # The built-in mean would be NaN for a batch whose points are all ignored.
    return losses.sum() / (truth != IGNORED).sum().clamp(min=1)


def lovasz_softmax(logits: Tensor, truth: Tensor) -> Tensor:
    """A differentiable stand-in for 1 - IoU, averaged over the classes that occur in `truth`.

    This is the loss of Berman, Triki and Blaschko (2018). For each class, the rows are taken from
    the greatest error to the least, and each error is weighted by the IoU that is lost if that row
    is wrong as well as all before it.
    """
    rows, classes = logits.shape
    members = truth == torch.arange(classes, device=truth.device)[:, None]
    # Ignored rows get the error 0 and so come last, since dropping them would wait for the GPU.
    errors = (logits.softmax(1).T - members.float()).abs() * (truth != IGNORED)
    errors, order = errors.contiguous().sort(dim=1, descending=True, stable=True)
    members = members.gather(1, order)
    sizes = members.sum(1, keepdim=True)
    intersection = sizes - members.cumsum(1)
    union = (intersection + torch.arange(1, rows + 1, device=truth.device)).float()
    # These are the differences between successive IoUs. Subtracting those in float32 would leave
    # mostly rounding error in a large batch. They are all 0 for a class that does not occur.
    lost = torch.where(members, 1, intersection / (union - 1).clamp(min=1)) / union
    return (errors * lost).sum() / sizes.count_nonzero().clamp(min=1)
