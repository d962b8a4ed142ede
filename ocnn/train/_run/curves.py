"""Keeping a run's `curves.png` up to date with its logs."""

import contextlib
import csv
import itertools
import re
import time
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any, cast

import lightning
from lightning.pytorch.callbacks import Checkpoint

from ocnn._support import is_replaceable, sparing_others
from ocnn.train._reports import save_curves
from ocnn.train._run.checkpoints import SaveCheckpoints
from ocnn.train._tasks import Task

# Drawing takes as long as many steps on a GPU, so short epochs are not each drawn.
_SECONDS_BETWEEN_PICTURES = 30


class DrawCurves(Checkpoint):
    """Draws the curves now and then, and when the run ends in any way.

    It is a `Checkpoint` so that Lightning runs it after those that write what it shows.
    """

    def __init__(self, folder: Path, checkpoints: SaveCheckpoints) -> None:
        self.folder, self.checkpoints = folder, checkpoints
        self._drawn_at = time.monotonic()

    def on_train_epoch_end(
        self, trainer: lightning.Trainer, task: lightning.LightningModule
    ) -> None:
        is_last = trainer.current_epoch + 1 == trainer.max_epochs
        if is_last or time.monotonic() - self._drawn_at > _SECONDS_BETWEEN_PICTURES:
            try:
                self._draw(trainer, task)
            except (OSError, ValueError) as error:
                warnings.warn(f"The curves were not drawn: {error}", stacklevel=1)

    def on_exception(
        self, trainer: lightning.Trainer, task: lightning.LightningModule, *args: Any
    ) -> None:
        # Another error here would hide the first.
        with contextlib.suppress(Exception):
            self._draw(trainer, task)

    def _draw(self, trainer: lightning.Trainer, task: lightning.LightningModule) -> None:
        if trainer.is_global_zero and (curves := read_curves(self.folder)):
            best, classes = self.checkpoints.best, list(cast(Task, task).config.data.classes)
            names = itertools.chain(["curves.png"], (f"curves.{i}.png" for i in itertools.count(2)))
            path = next(filter(is_replaceable, map(self.folder.joinpath, names)))
            with sparing_others():
                save_curves(path, curves, classes, best.epoch if best else None)
        self._drawn_at = time.monotonic()


def read_curves(folder: Path) -> dict[str, dict[int, float]]:
    """Each value that was logged once an epoch, by epoch, over all starts of the run."""
    tables = {
        int(found[1]): path
        for path in folder.glob("logs/version_*/metrics.csv")
        if (found := re.fullmatch(r"version_(\d+)", path.parent.name))
    }
    rows: list[tuple[int, dict[str, str]]] = []
    for version in sorted(tables):
        with tables[version].open(encoding="utf-8", newline="") as file:
            new = [
                (int(row["epoch"]), row)
                for row in csv.DictReader(file)
                if any(value and _is_of_an_epoch(name) for name, value in row.items())
            ]
        # A start repeats the epochs after the checkpoint, and so replaces what was logged of them.
        rows = [row for row in rows if not new or row[0] < new[0][0]] + new
    curves: dict[str, dict[int, float]] = defaultdict(dict)
    for epoch, row in rows:
        for name in filter(_is_of_an_epoch, row):
            if row[name]:
                curves[name][epoch] = float(row[name])
    return dict(curves)


def _is_of_an_epoch(name: str | None) -> bool:
    return name is not None and (name == "train/loss" or name.startswith("val/"))
