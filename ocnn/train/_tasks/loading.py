"""Finding a task by its name, and loading a trained one."""

import os
import shlex
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ocnn._support import suggest
from ocnn.train._config import (
    choose_device,
    config_from_dict,
    imported,
    is_import_path,
    last_name,
    with_paths_restored,
)
from ocnn.train._tasks.checkpoint import check_class, find_checkpoint, read_checkpoint
from ocnn.train._tasks.classification import Classification
from ocnn.train._tasks.divergence import NotFiniteError, has_finite_weights
from ocnn.train._tasks.labelling import LabellingTask
from ocnn.train._tasks.segmentation import Segmentation
from ocnn.train._tasks.task import Task

TaskType = type[Task] | str | None
NetworkType = Callable[..., torch.nn.Module] | str | None


def find_task(given: TaskType, name: str) -> type[Task]:
    """The class that is `given` or whose import path is, or else the built-in one of that name."""
    if given:
        found = imported(given, "task_type") if isinstance(given, str) else given
        if not (isinstance(found, type) and issubclass(found, Task)):
            raise ValueError(f"task_type must be a subclass of ocnn.train.Task, not {given!r}.")
        return found
    tasks: dict[str, type[Task]] = {"classification": Classification, "segmentation": Segmentation}
    if name not in tasks:
        raise ValueError(
            f"task cannot be {name!r} here. {suggest(name, tasks)} For another task, name its "
            "class with --task-type FILE.py:NAME."
        )
    return tasks[name]


def load_task(
    checkpoint: str | os.PathLike[str],
    device: str | torch.device = "auto",
    task_type: TaskType = None,
    network: NetworkType = None,
) -> Any:
    """Loads a trained task from its checkpoint. None of the training files is needed.

    Args:
        checkpoint: A checkpoint, or a run's folder for its `best.ckpt` or else its `last.ckpt`.
            Loading it runs no code from the file.
        device: "auto" for the GPU if there is one, or "cpu", "cuda" or "cuda:N".
        task_type: The task's class, or its import path; by default the built-in one that the
            checkpoint names. The run of a subclass needs it, unless that changes only training.
        network: For a run whose `model.name` is an import path: that class or function, or its
            path on this machine. Only what is given here is imported.

    Returns:
        The task, on `device` and in eval mode.

    Raises:
        ValueError: The file is damaged, is not a checkpoint of ocnn, is from a newer version,
            needs a class that was not given, or has weights that are not finite.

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
    task_type = find_task(task_type, settings["task"])
    check_class(checkpoint, stored["ocnn"], task_type)
    config = config_from_dict(settings, task_type.schema)
    if issubclass(task_type, LabellingTask):
        config.model.name = _allowed_network(checkpoint, config.model.name, network)
    task = task_type(config)
    try:
        task.load_state_dict(stored["state_dict"])
    except RuntimeError as error:
        first = textwrap.shorten(str(error).partition("\n")[2], 300)
        raise ValueError(
            f"The weights of {checkpoint} do not fit the network as its code now is. Use the code "
            f"that it was trained with. {first}"
        ) from error
    if not has_finite_weights(task):
        raise NotFiniteError(
            f"{checkpoint} has weights that are not finite: its training diverged. Train again, "
            "with a lower optimizer.lr."
        )
    if isinstance(task, LabellingTask):
        LabellingTask.on_load_checkpoint(task, stored)
    return task.to(choose_device(str(device))).eval()


def load_labelling_task(
    checkpoint: str | os.PathLike[str],
    device: str | torch.device,
    task_type: TaskType,
    network: NetworkType,
) -> Any:
    """As `load_task`, for the commands that need a `Classification` or a `Segmentation`."""
    task = load_task(checkpoint, device, task_type, network)
    if not isinstance(task, Classification | Segmentation):
        raise ValueError("task_type must be a subclass of Classification or Segmentation.")
    return task


def _allowed_network(checkpoint: Path, stored: str | None, given: NetworkType) -> str | None:
    """The `model.name` to build. An import path is always the user's, never the checkpoint's."""
    if not (stored and is_import_path(stored)):
        if given:
            raise ValueError(f"{checkpoint} holds a network of ocnn's. Leave out --network.")
        return stored
    if given and not isinstance(given, str):
        given = f"{given.__module__}:{given.__qualname__}"
    if given and is_import_path(given) and last_name(given) == last_name(stored):
        return given
    raise ValueError(
        f"{checkpoint} holds the weights of {stored}, and opening a checkpoint imports no code by "
        "itself. If you trust that code, name it as it lies here: "
        f"--network {shlex.quote(stored)}, or network= in Python."
    )
