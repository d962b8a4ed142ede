"""The processes that share the files of a job: one alone, or those that torchrun has started."""

import contextlib
import heapq
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ocnn.train._config import choose_device, is_launched, join_processes
from ocnn.train._survey import share_with_threads

T = TypeVar("T")

# A process that is done waits for the slowest, for however long. If one dies, torchrun ends all.
_PATIENCE = timedelta(days=30)


def is_first_process() -> bool:
    """Whether this process is the one that speaks for all."""
    return not is_launched() or os.environ["RANK"] == "0"


@dataclass(frozen=True)
class Team:
    """This process is number `rank` of `size`."""

    rank: int = 0
    size: int = 1
    group: Any = None

    def gather(self, value: T) -> list[T]:
        """The `value` of each process, once all have called this."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.group)
        return values

    def check_same(self, sources: Sequence[Path]) -> None:
        lists = self.gather(list(sources))
        if other := next((found for found in lists if found != lists[0]), None):
            odd = min({*other} ^ {*lists[0]}, default="their order")
            raise ValueError(
                f"The processes found different files, such as {odd}. Give all the same command, "
                "and let every host see the same folders."
            )

    def map(self, function: Callable[[Path], T], paths: Sequence[Path]) -> dict[Path, T]:
        """The result for each path, of which every process works out a part."""
        own = share_with_threads(function, paths[self.rank :: self.size])
        return {path: found for part in self.gather(own) for path, found in part.items()}

    def share(self, runs: Sequence[list[Path]]) -> list[Path]:
        """This process's `runs` of files, in their order. The shares are of about equal size."""
        own = set(range(len(runs)))
        if self.size > 1:
            sizes = [sum(map(size_of, run)) for run in runs] if self.rank == 0 else []
            sizes, loads = self.gather(sizes)[0], [(0, rank) for rank in range(self.size)]
            for number in sorted(own, key=lambda number: -sizes[number]):
                load, rank = loads[0]
                heapq.heapreplace(loads, (load + sizes[number] + 1, rank))
                if rank != self.rank:
                    own.remove(number)
        return [source for number in sorted(own) for source in runs[number]]

    def device(self, name: str) -> torch.device:
        """Unless `name` picks one GPU, the processes of a host take its GPUs in turn."""
        device = choose_device(name)
        if self.size > 1 and device.type == "cuda" and device.index is None:
            device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
            torch.cuda.set_device(device)
        return device


@contextlib.contextmanager
def joined(distributed: bool) -> Iterator[Team]:
    """Joins the other processes over Gloo, since only small values on the CPU are exchanged."""
    if not (distributed and is_launched()):
        yield Team()
        return
    if dist.is_initialized():
        group = dist.new_group(backend="gloo", timeout=_PATIENCE)
    else:
        group = None
        join_processes("gloo", timeout=_PATIENCE)
    try:
        yield Team(dist.get_rank(), dist.get_world_size(), group)
    finally:
        dist.destroy_process_group(group)


def size_of(source: Path) -> int:
    try:
        return sum(p.stat().st_size for p in (source.iterdir() if source.is_dir() else [source]))
    except OSError:
        return 0  # Reading the file will report it.
