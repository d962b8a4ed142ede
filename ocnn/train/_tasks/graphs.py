"""Running the network of a built-in task as CUDA graphs."""

import contextlib
from collections.abc import Iterator

from ocnn._graphs import graphed, is_graphed
from ocnn.train._tasks.classification import Classification
from ocnn.train._tasks.segmentation import Segmentation
from ocnn.train._tasks.task import Task


@contextlib.contextmanager
def graphed_network(task: Task, enabled: bool, deterministic: bool) -> Iterator[None]:
    """Graphs `task.model` within the block, and then gives the graphs' memory back.

    Other tasks, and networks whose `forward` was already replaced, are left as they are. So is any
    network if the run is `deterministic`: a graph's sizes, and so its rounding, depend on the
    batches that came before, which a resumed run has not seen.
    """
    is_wanted = enabled and not deterministic and isinstance(task, Classification | Segmentation)
    model = task.get_submodule("model") if is_wanted else None
    if model is None or is_graphed(model) or "forward" in vars(model):
        yield
        return
    graphed(model)
    try:
        yield
    finally:
        del model.forward
