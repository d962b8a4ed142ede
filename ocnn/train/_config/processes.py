"""The device of a run, and this process's place among those that torchrun has started."""

import atexit
import os
import time
import uuid
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from lightning.fabric.utilities.data import suggested_max_num_workers

from ocnn.train._config.schema import TrainConfig

_MAX_WORKERS = 8
# As long as PyTorch waits for a process.
_JOIN_SECONDS = 1800


@dataclass(frozen=True)
class Processes:
    """This process is number `rank` of `count`, and has `workers` loader processes."""

    accelerator: str
    rank: int
    count: int
    per_host: int
    workers: int

    @property
    def device(self) -> torch.device:
        if self.accelerator == "cuda" and self.count > 1:
            return torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        return torch.device(self.accelerator)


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


def is_launched() -> bool:
    """Whether torchrun has started this process."""
    return dist.is_available() and dist.is_torchelastic_launched()


def find_processes(settings: TrainConfig) -> Processes:
    accelerator = choose_device(settings.device).type
    rank, count, per_host = 0, 1, 1
    if is_launched():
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


def join_for_training(processes: Processes) -> None:
    """Makes the group that Lightning would make, which then uses this one."""
    if processes.count == 1 or dist.is_initialized():
        return
    if processes.accelerator == "cpu":
        join_processes("gloo")
        return
    torch.cuda.set_device(processes.device)
    join_processes("nccl", device_id=processes.device)
    # NCCL warns of a group that is still there at the exit.
    atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())


def join_processes(backend: str, **options: Any) -> None:
    """`init_process_group` for the processes of torchrun, also after it has restarted them."""
    store, rank, size = next(dist.rendezvous("env://"))
    # torchrun's store outlives a group, and still has the addresses of an earlier one.
    store = dist.PrefixStore(_new_prefix(dist.PrefixStore("ocnn", store), rank, size), store)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, **options)


def _new_prefix(store: dist.Store, rank: int, size: int) -> str:
    """A name that no group has had, which the first process hands to each of the others.

    torchrun's count of restarts would not do, because each host keeps its own.
    """
    name = uuid.uuid4().hex
    if rank:
        store.set(f"asks/{rank}", name)
        prefix = store.get(name).decode()
        store.set(f"{prefix}/{rank}", "taken")
        return prefix
    deadline = time.monotonic() + _JOIN_SECONDS
    for other in range(1, size):
        # The question may be that of a dead process, so it is read until an answer is taken.
        while not store.check([f"{name}/{other}"]):
            if time.monotonic() > deadline:
                raise TimeoutError(f"Process {other} has not joined. See the log of its host.")
            store.set(store.get(f"asks/{other}").decode(), name)
            time.sleep(0.002)
    return name
