"""The parts of a network that `train.freeze` keeps as they are."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from torch import nn

from ocnn._support import suggest

# Parts are named as in the user's own network, whatever the task has wrapped around it.
_WRAPPERS = re.compile(r"^model\.(body\.)?")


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
