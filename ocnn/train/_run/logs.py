"""The logs of a run."""

import contextlib
import csv
import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_only

from ocnn._support import replacing, writing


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
