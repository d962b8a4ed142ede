"""Running the network of a built-in task as CUDA graphs."""

import contextlib
import gc
from collections.abc import Iterator

import torch

from ocnn._graphs import graphed
from ocnn.train._tasks.classification import Classification
from ocnn.train._tasks.segmentation import Segmentation
from ocnn.train._tasks.task import Task


@contextlib.contextmanager
def graphed_network(task: Task, enabled: bool) -> Iterator[None]:
    """Graphs `task.model` within the block, and then gives the graphs' memory back.

    Other tasks, and networks whose `forward` was already replaced, are left as they are.
    """
    is_built_in = isinstance(task, Classification | Segmentation)
    if not (enabled and is_built_in) or "forward" in vars(task.model):
        yield
        return
    model = graphed(task.get_submodule("model"))
    try:
        yield
    finally:
        del model.forward
        if torch.cuda.is_initialized():
            gc.collect()  # A capture's snapshot of the model refers to the `forward` that holds it.
