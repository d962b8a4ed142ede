"""What a job learns of one file, or why it could not."""

from dataclasses import dataclass, field
from pathlib import Path

import torch

from ocnn.train._reports import Pairs


@dataclass
class Outcome:
    """It holds plain values only, so that it can be stored as JSON and sent to other processes."""

    pairs: Pairs = field(default_factory=list)
    """How the predictions compare with the file's labels; empty if it has none of a class."""
    choice: tuple[int, float] | None = None
    """A classifier's class index for the file, and its probability."""
    probabilities: list[float] = field(default_factory=list)
    """A classifier's probability of each class, if the job asks for them."""
    unlisted: list[tuple[int, int]] = field(default_factory=list)
    """Each label in the file that the model neither has nor ignores, and its number of points."""
    has_picture: bool = False
    kept: list[tuple[int, int]] = field(default_factory=list)
    """Each label that rows of the copy have kept in place of the network's, and their number."""
    unlabelled: int = 0
    """The rows that got no label from the network, and had none to keep."""
    error: str | None = None
    is_refused: bool = False
    """Whether the error is about the model or the output, and not about reading the file."""


def reason(source: Path, error: Exception) -> str:
    if isinstance(error, torch.OutOfMemoryError):
        return f"{source}: out of GPU memory. Lower --max-points, or use --device cpu."
    if str(source) in str(error):
        return str(error)
    if isinstance(error, ValueError | OSError | ModuleNotFoundError):
        return f"{source}: {error}"
    return f"{source}: {type(error).__name__}: {error}"
