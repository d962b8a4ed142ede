"""The folder of a run: one writer at a time, and one config for good."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from ocnn.train._checkpoint import read_checkpoint
from ocnn.train._config import Config

# What may differ when a run goes on, perhaps on another machine.
_FREE_KEYS = {
    *("output", "data.root", "data.cache_mb", "train.device", "train.workers"),
    *("train.validate_every", "train.checkpoint_every", "train.progress_bar"),
    *("train.precision", "train.sync_batchnorm", "train.deterministic"),
}


@contextlib.contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Creates the folder and keeps other runs out of it. The lock dies with the process."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = filelock.FileLock(folder / ".lock").acquire(timeout=0)
    except filelock.Timeout:
        raise OSError(
            f"Another run is writing to {folder}. Choose another: output=FOLDER"
        ) from None
    with held:
        yield


def epochs_done(checkpoint: Path, config: Config) -> int:
    """How far the run has come. Refuses a checkpoint that was trained with other settings."""
    if not checkpoint.exists():
        return 0
    stored = read_checkpoint(checkpoint)["ocnn"]
    before, now = _flatten(stored["config"]), _flatten(dataclasses.asdict(config))
    changes = [
        f"{key} was {before[key]}, is {now[key]}"
        for key in before
        if key in now and key not in _FREE_KEYS and _differ(before[key], now[key])
    ]
    if changes:
        raise ValueError(
            f"{checkpoint} belongs to a run with other settings ({'; '.join(changes)}). Restore "
            "them to resume it, or start a new run with output=FOLDER."
        )
    return stored["epochs_done"]


def _differ(a: Any, b: Any) -> bool:
    # Equal dicts may differ in order, and the order of the classes is that of the outputs.
    return a != b or (isinstance(a, dict) and list(a) != list(b))


def _flatten(settings: dict[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        is_section = isinstance(value, dict)
        flat |= {f"{name}.{key}": value[key] for key in value} if is_section else {name: value}
    return flat
