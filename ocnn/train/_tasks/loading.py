"""Finding a task by its name, and loading a trained one."""

import os
from typing import Any

import torch

from ocnn._support import suggest
from ocnn.train._config import choose_device, config_from_dict, with_paths_restored
from ocnn.train._tasks.checkpoint import find_checkpoint, read_checkpoint
from ocnn.train._tasks.classification import Classification
from ocnn.train._tasks.divergence import NotFiniteError, has_finite_weights
from ocnn.train._tasks.identity import check_class
from ocnn.train._tasks.labelling import LabellingTask
from ocnn.train._tasks.segmentation import Segmentation
from ocnn.train._tasks.task import Task


def builtin_task(name: str) -> type[Task]:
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
    """Loads a trained task from its checkpoint. None of the training files is needed.

    Args:
        checkpoint: A checkpoint, or a run's folder for its `best.ckpt` or else its `last.ckpt`.
            Loading it runs no code from the file.
        device: "auto" for the GPU if there is one, or "cpu", "cuda" or "cuda:N".
        task_type: The task's class; by default the built-in one that the checkpoint names. The
            run of a subclass needs that class, unless it changes only training.

    Returns:
        The task, on `device` and in eval mode.

    Raises:
        ValueError: The file is damaged, is not a checkpoint of ocnn, is from a newer version, is
            of another class, or has weights that are not finite.

    Example:
        ```python
        task = load_task("runs/site")
        cloud = task.read_points("north.laz")
        indices = task.predict(cloud)
        ```
    """
    checkpoint = find_checkpoint(checkpoint)
    stored = read_checkpoint(checkpoint)
    settings = with_paths_restored(stored["ocnn"]["config"], checkpoint.parent)
    task_type = task_type or builtin_task(settings["task"])
    check_class(checkpoint, stored["ocnn"], task_type)
    task = task_type(config_from_dict(settings, task_type.schema))
    task.load_state_dict(stored["state_dict"])
    if not has_finite_weights(task):
        raise NotFiniteError(
            f"{checkpoint} has weights that are not finite: its training diverged. Train again, "
            "with a lower optimizer.lr."
        )
    if isinstance(task, LabellingTask):
        LabellingTask.on_load_checkpoint(task, stored)
    return task.to(choose_device(str(device))).eval()
