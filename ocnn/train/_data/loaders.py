"""Batches whose content depends only on the seed and the epoch.

So neither the number of workers or processes, nor a restart, changes what a step sees.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, Sampler, default_collate, get_worker_info

from ocnn.octree import Points, merge_points
from ocnn.train._config import Processes, TrainConfig

# A batch, as the index and the seed of each of its samples.
_BatchPlan = list[tuple[int, int]]


def derive_seed(*parts: int) -> int:
    return int(np.random.SeedSequence(parts).generate_state(1)[0])


def train_loader(
    dataset: Any, settings: TrainConfig, processes: Processes, first_epoch: int
) -> DataLoader[Any]:
    sampler = _EpochSampler(len(dataset), settings, processes, first_epoch)
    # Batches from workers are pinned by a thread of their own, and are then uploaded at no cost.
    pinned = processes.workers > 0 and processes.accelerator == "cuda"
    return _loader(dataset, sampler, processes.workers, pinned)


def val_loader(dataset: Any, batch_size: int, processes: Processes) -> DataLoader[Any]:
    """Divides whole batches among the processes, and pads the shorter shares with None.

    Padding with real samples, as DistributedSampler does, would count them twice.
    """
    plan = [(index, index) for index in range(len(dataset))]
    batches = [plan[start : start + batch_size] for start in range(0, len(plan), batch_size)]
    batches += [[]] * (-len(batches) % processes.count)
    share = batches[processes.rank :: processes.count]
    # Starting a worker pays only if it has several batches to load.
    return _loader(dataset, share, min(processes.workers, len(share) // 8))


def _loader(dataset: Any, sampler: Any, workers: int, pinned: bool = False) -> DataLoader[Any]:
    return DataLoader(
        _Batches(dataset),
        batch_size=None,
        sampler=sampler,
        collate_fn=_unchanged,
        num_workers=workers,
        persistent_workers=workers > 0,
        pin_memory=pinned,
        # Otherwise starting the workers would draw from the generator that dropout uses.
        generator=torch.Generator(),
    )


def _unchanged(batch: Any) -> Any:
    """The default would turn tuples into lists, and a spawned worker cannot unpickle a lambda."""
    return batch


def _collate(samples: Sequence[Any]) -> Any:
    if isinstance(samples[0], Points):
        batch = merge_points(list(samples))
        return _in_one_block(batch) if get_worker_info() else batch
    if isinstance(samples[0], tuple):
        return tuple(_collate(column) for column in zip(*samples, strict=True))
    return default_collate(list(samples))


def _in_one_block(batch: Points) -> Points:
    """Moves the fields into one piece of shared memory.

    A worker hands over each piece through a connection of its own, which costs the training process
    half a millisecond.
    """
    fields = {name: value for name, value in vars(batch).items() if torch.is_tensor(value)}
    # Whole multiples of 16 bytes keep every field aligned.
    sizes = [math.ceil(field.nbytes / 16) * 16 for field in fields.values()]
    pieces = torch.empty(sum(sizes), dtype=torch.uint8).share_memory_().split(sizes)
    for (name, field), piece in zip(fields.items(), pieces, strict=True):
        setattr(batch, name, piece[: field.nbytes].view(field.dtype).view(field.shape).copy_(field))
    return batch


class _Batches(Dataset[Any]):
    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __getitem__(self, plan: _BatchPlan) -> Any:
        samples = []
        with torch.random.fork_rng(devices=[]):
            for index, seed in plan:
                torch.default_generator.manual_seed(seed)
                samples.append(self.dataset[index])
        return _collate(samples) if samples else None


class _EpochSampler(Sampler[_BatchPlan]):
    """Full batches from one shuffle of the data set after another."""

    def __init__(self, size: int, settings: TrainConfig, processes: Processes, epoch: int) -> None:
        self.size, self.settings, self.processes, self.epoch = size, settings, processes, epoch

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        # Whole steps, since a last one with fewer batches would be weighted as a whole one.
        samples, batches = self.settings.samples_per_epoch or self.size, self.settings.accumulate
        return math.ceil(samples / (self.settings.batch_size * batches)) * batches

    def __iter__(self) -> Iterator[_BatchPlan]:
        batch_size = self.settings.batch_size
        total = len(self) * batch_size
        rng = np.random.default_rng([self.settings.seed, self.epoch])
        order = np.concatenate([rng.permutation(self.size) for _ in range(0, total, self.size)])
        plan = list(
            zip(order[:total].tolist(), rng.integers(2**32, size=total).tolist(), strict=True)
        )
        for start in range(0, total, batch_size):
            yield plan[start + self.processes.rank : start + batch_size : self.processes.count]
