"""How a run reports: its logs, its progress on a screen or in a log file, and `curves.png`."""

import contextlib
import csv
import io
import itertools
import re
import sys
import time
import warnings
from collections import defaultdict
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any, cast

import lightning
from lightning.pytorch.callbacks import Checkpoint, TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_only

from ocnn._support import is_replaceable, is_screen, replacing, sparing_others, writing
from ocnn.train._reports import save_curves
from ocnn.train._run.checkpoints import SaveCheckpoints
from ocnn.train._tasks import Task

# Drawing takes as long as many steps on a GPU, so short epochs are not each drawn.
_SECONDS_BETWEEN_PICTURES = 30


class MetricsTable(CSVLogger):
    """Writes `logs/version_N/metrics.csv` atomically and in UTF-8.

    Lightning's own logger rewrites the file in place, and in the locale's encoding.
    """

    def __init__(self, folder: Path) -> None:
        super().__init__(folder, "logs")
        self._rows: list[dict[str, Any]] = []

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        self._rows.append({**metrics, "step": step})

    def save(self) -> None:
        """Does nothing, since Lightning calls it after every step in which a task logs."""

    def finalize(self, status: str) -> None:
        # After a failure, another error here would hide the first.
        if status == "success":
            self.write()

    @rank_zero_only
    def write(self) -> None:
        if not self._rows:
            return
        text = io.StringIO()
        writer = csv.DictWriter(text, sorted({name for row in self._rows for name in row}))
        writer.writeheader()
        writer.writerows(self._rows)
        with replacing(Path(self.log_dir, "metrics.csv"), locked=True) as stream:
            stream.write(text.getvalue().encode())


class Board(TensorBoardLogger):
    """Writes TensorBoard's events, and names their folder if that fails."""

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        with writing(Path(self.log_dir)):
            # The base class would report a failed write as a value of the wrong type.
            try:
                super().log_metrics(metrics, step)
            except ValueError as error:
                raise error.__cause__ if isinstance(error.__cause__, OSError) else error from None

    def save(self) -> None:
        with writing(Path(self.log_dir)):
            super().save()

    def finalize(self, status: str) -> None:
        # After a failure, another error here would hide the first.
        with writing(Path(self.log_dir)) if status == "success" else contextlib.suppress(OSError):
            super().finalize(status)


class WriteMetrics(Checkpoint):
    """Writes the table after each epoch. Lightning runs a `Checkpoint` after the task's hooks."""

    def __init__(self, table: MetricsTable) -> None:
        self.table = table

    def on_train_epoch_end(self, *args: Any) -> None:
        self.table.write()


def progress_display() -> lightning.Callback:
    return ProgressBar() if is_screen(sys.stdout) else ProgressLines()


class ProgressBar(TQDMProgressBar):
    """Counts epochs from 1, and leaves out the version of the logs."""

    def get_metrics(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        metrics = super().get_metrics(*args, **kwargs)
        metrics.pop("v_num", None)
        return metrics

    def on_train_epoch_start(self, trainer: lightning.Trainer, *args: Any) -> None:
        super().on_train_epoch_start(trainer, *args)
        epoch = f"Epoch {trainer.current_epoch + 1}/{trainer.max_epochs}"
        self.train_progress_bar.set_description(epoch)


class ProgressLines(Checkpoint):
    """Prints a line after each epoch. Lightning runs a `Checkpoint` after the task's hooks."""

    def on_train_epoch_start(self, trainer: lightning.Trainer, *args: Any) -> None:
        self._start = time.monotonic()
        # The scores of an earlier validation would pass for this epoch's.
        trainer.progress_bar_metrics.clear()

    def on_train_epoch_end(self, trainer: lightning.Trainer, *args: Any) -> None:
        if trainer.is_global_zero:
            took = timedelta(seconds=round(time.monotonic() - self._start))
            values = [f"{k}={v:.4g}" for k, v in sorted(trainer.progress_bar_metrics.items())]
            epoch = f"Epoch {trainer.current_epoch + 1}/{trainer.max_epochs}"
            print(f"{epoch} in {took}: {', '.join(values)}", flush=True)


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
