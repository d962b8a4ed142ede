"""What the training loop needs from a task."""

import abc
import dataclasses
import locale
from typing import Any, ClassVar

import lightning
import torch
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torchmetrics import MeanMetric

from ocnn._text import encodable
from ocnn.octree import Octree, Points
from ocnn.train._checkpoint import CHECKPOINT_VERSION
from ocnn.train._config import Config
from ocnn.train._config_checks import check_config
from ocnn.train._loaders import derive_seed
from ocnn.train._optimizer import build_optimizer, build_schedule


class Task(lightning.LightningModule, abc.ABC):
    """A network with its data, loss and scores. A subclass creates the network in `__init__`.

    A sample is a Points, anything that torch collates by default, or a tuple of those. It
    reaches `loss` and `evaluate` merged and on the device. Data sets draw their random numbers
    from torch's CPU generator, which the loop seeds for each sample.
    """

    name: ClassVar[str]
    """The value of the config's `task`."""
    schema: ClassVar[type[Config]] = Config

    def __init__(self, config: Config) -> None:
        super().__init__()
        if config.task not in ("", self.name):
            raise ValueError(f"The config is for the task {config.task!r}, not {self.name!r}.")
        check_config(config)
        self.config = dataclasses.replace(config, task=self.name)
        self.val_batch_size = config.train.batch_size
        self.last_scores: dict[str, float] = {}
        self._epoch_loss = MeanMetric(nan_strategy="disable")

    @abc.abstractmethod
    def datasets(self) -> tuple[Any, Any]:
        """The training and the validation set, each with a length. The second may be empty."""

    @abc.abstractmethod
    def loss(self, batch: Any) -> torch.Tensor:
        """The loss of a training batch."""

    @abc.abstractmethod
    def evaluate(self, batch: Any) -> None:
        """Adds a validation batch to the task's torchmetrics."""

    @abc.abstractmethod
    def scores(self) -> dict[str, float]:
        """Computes and resets those metrics. Every process calls it."""

    def build_octree(self, batch: Points) -> Octree:
        """The octree of merged clouds that lie in the cube [-1, 1]."""
        settings = self.config.octree
        octree = Octree(settings.depth, settings.full_depth, batch.batch_size, batch.device)
        with torch.autocast(self.device.type, enabled=False):
            octree.build_octree(batch)
            octree.construct_all_neigh()
        return octree

    def configure_optimizers(self) -> OptimizerLRScheduler:
        optimizer = build_optimizer(self, self.config.optimizer)
        steps = int(self.trainer.estimated_stepping_batches)
        schedule = build_schedule(optimizer, self.config, steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def on_train_epoch_start(self) -> None:
        settings = self.config.train
        # A resumed run then has the same dropout, with no generator state to be stored.
        torch.manual_seed(derive_seed(settings.seed, self.current_epoch, self.global_rank))
        if self.current_epoch + 1 == settings.epochs:
            # The last epoch is validated even if `validate_every` does not divide their number.
            self.trainer.check_val_every_n_epoch = 1

    def training_step(self, batch: Any, batch_index: int) -> torch.Tensor:
        loss = self.loss(batch)
        # The default weight is a number, and uploading it would wait for the GPU.
        self._epoch_loss.update(loss.detach(), torch.ones_like(loss))
        return loss

    def on_train_epoch_end(self) -> None:
        loss = self._epoch_loss.compute()
        self._epoch_loss.reset()
        # This runs before the checkpoint is written, so the last good one survives.
        if not loss.isfinite():
            raise FloatingPointError(
                f"The loss became {float(loss)} in epoch {self.current_epoch + 1}. "
                "Lower optimizer.lr, or set train.precision=float32."
            )
        rate = self.trainer.optimizers[0].param_groups[0]["lr"]
        self._record({"train/loss": float(loss), "train/lr": rate})

    def validation_step(self, batch: Any, batch_index: int) -> None:
        if batch is not None:
            self.evaluate(batch)

    def on_validation_epoch_end(self) -> None:
        self.last_scores = self.scores()
        self._record({f"val/{name}": value for name, value in self.last_scores.items()})

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["ocnn"] = {
            "version": CHECKPOINT_VERSION,
            "config": dataclasses.asdict(self.config),
            "epochs_done": self.current_epoch + 1,
        }

    def _record(self, values: dict[str, float]) -> None:
        """Logs values that are already reduced over the processes, and saves them at once."""
        shown = values.keys() & {"train/loss", "val/accuracy", "val/miou"}
        self.trainer.progress_bar_metrics.update({name: values[name] for name in sorted(shown)})
        # Lightning writes its CSV file in the locale's encoding.
        encoding = locale.getpreferredencoding(False)
        values = {encodable(name, encoding): value for name, value in values.items()}
        for logger in self.loggers:
            logger.log_metrics({"epoch": self.current_epoch + 1, **values}, self.global_step)
            logger.save()
