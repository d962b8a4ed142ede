"""How a run shows its progress: with a bar on a screen, and with a line an epoch in a log file."""

import sys
import time
from datetime import timedelta
from typing import Any

import lightning
from lightning.pytorch.callbacks import Checkpoint, TQDMProgressBar

from ocnn._support import is_screen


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
