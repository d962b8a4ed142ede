"""The tasks that a config or a checkpoint can name."""

import os
from pathlib import Path
from typing import Any

import torch

from ocnn._text import suggest
from ocnn.train._checkpoint import read_checkpoint
from ocnn.train._classification import Classification
from ocnn.train._config_file import config_from_dict
from ocnn.train._processes import choose_device
from ocnn.train._segmentation import Segmentation
from ocnn.train._task import Task


def task_named(name: str) -> type[Task]:
    tasks: dict[str, type[Task]] = {"classification": Classification, "segmentation": Segmentation}
    if name not in tasks:
        raise ValueError(
            f"task cannot be {name!r} here. {suggest(name, tasks)} Other tasks run from their "
            "own scripts."
        )
    return tasks[name]


def load_task(
    checkpoint: str | os.PathLike[str],
    device: str | torch.device = "auto",
    task_type: type[Task] | None = None,
) -> Any:
    """The trained task in a checkpoint, in eval mode. It needs none of the training files."""
    stored = read_checkpoint(Path(checkpoint))
    settings = stored["ocnn"]["config"]
    task_type = task_type or task_named(settings["task"])
    task = task_type(config_from_dict(settings, task_type.schema))
    task.load_state_dict(stored["state_dict"])
    return task.to(choose_device(str(device))).eval()
