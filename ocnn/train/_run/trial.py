"""One step of each kind that a run takes, so that its kernels can be tuned and compiled ahead."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator

import torch
from lightning.fabric.utilities import move_data_to_device

from ocnn.train._config import Config, find_processes
from ocnn.train._data import train_loader
from ocnn.train._run.loop import set_up
from ocnn.train._tasks import find_task, graphed_network


@contextlib.contextmanager
def trial_steps(config: Config, device: torch.device) -> Iterator[Callable[[], None]]:
    """Yields a function that runs the network in training and in evaluation. Nothing is saved."""
    task, (train_set, _), _ = set_up(find_task(None, config.task), config, None)
    settings = task.config.train
    processes = dataclasses.replace(find_processes(settings), workers=0)
    batch = move_data_to_device(next(iter(train_loader(train_set, settings, processes, 0))), device)
    clouds = batch[0] if isinstance(batch, tuple) else batch  # A classifier's has labels too.
    task.to(device)
    is_mixed = settings.precision != "float32" and device.type == "cuda"
    dtype = getattr(torch, settings.precision) if is_mixed else None

    def steps() -> None:
        with torch.autocast(device.type, dtype, is_mixed):
            loss = task.train().loss(batch)
        loss.backward()
        with torch.autocast(device.type, dtype, is_mixed), torch.no_grad():
            task.eval()(clouds)

    with graphed_network(task, settings.cuda_graphs, settings.deterministic):
        yield steps
