"""The device of a run, and this process's place among those that torchrun has started."""

import os
from dataclasses import dataclass

import torch
from lightning.fabric.utilities.data import suggested_max_num_workers

from ocnn.train._config.schema import TrainConfig

_MAX_WORKERS = 8


@dataclass(frozen=True)
class Processes:
    """This process is number `rank` of `count`, and has `workers` loader processes."""

    accelerator: str
    rank: int
    count: int
    per_host: int
    workers: int


def choose_device(name: str) -> torch.device:
    """The device of that name; "auto" is the GPU if there is one."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name != "cpu":
        gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
        if name not in gpus and not (gpus and name == "cuda"):
            choices = ", ".join(["auto", "cpu", *gpus])
            raise ValueError(f"PyTorch finds no device {name!r}. Choose from: {choices}.")
    return torch.device(name)


def find_processes(settings: TrainConfig) -> Processes:
    accelerator = choose_device(settings.device).type
    rank, count, per_host = 0, 1, 1
    if torch.distributed.is_available() and torch.distributed.is_torchelastic_launched():
        rank, count, per_host = (
            int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
        )
    if settings.batch_size % count:
        raise ValueError(
            f"train.batch_size ({settings.batch_size}) is the total over all processes, so it "
            f"must be a multiple of their number ({count})."
        )
    if settings.sync_batchnorm and count > 1 and accelerator == "cpu":
        raise ValueError(
            "PyTorch synchronises batch norm on GPUs only: unset train.sync_batchnorm."
        )
    workers = settings.workers
    if workers is None:
        # On the CPU, workers would only take cores from the network.
        spare = suggested_max_num_workers(per_host) if accelerator == "cuda" else 0
        workers = min(spare, _MAX_WORKERS)
    return Processes(accelerator, rank, count, per_host, workers)
