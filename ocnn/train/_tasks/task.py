"""What the training loop needs from a task."""

import abc
import dataclasses
from typing import Any, ClassVar, Self

import lightning
import torch
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from lightning_utilities import apply_to_collection
from torchmetrics import MeanMetric

from ocnn.octree import Octree, Points
from ocnn.octree._cells import max_batch_size
from ocnn.train._config import Config, check_config, find_processes, shareable
from ocnn.train._data import derive_seed
from ocnn.train._tasks.checkpoint import CHECKPOINT_VERSION, describe_class
from ocnn.train._tasks.divergence import diverged
from ocnn.train._tasks.optimizer import build_optimizer, build_schedule, freeze


class Task(lightning.LightningModule, abc.ABC):
    """The base class of what `train` trains: a network with its data, loss and scores.

    A subclass sets `name`, creates its network and its torchmetrics in `__init__`, and defines
    `datasets`, `loss`, `evaluate` and `scores`.

    A sample is a `Points`, anything that torch collates by default, or a tuple of those. It
    reaches `loss` and `evaluate` merged into a batch and on the device. Data sets should draw
    their random numbers from torch's CPU generator, which the loop seeds for each sample.

    Args:
        config: The settings of the run, an instance of `schema`.

    Attributes:
        config: Those settings, with `task` filled in.
        val_batch_size: The samples in a validation batch; by default `train.batch_size`.
        last_scores: What `scores` returned after the last validation.

    Example:
        ```python
        class Line(Task):
            name = "line"

            def __init__(self, config):
                super().__init__(config)
                self.slope = torch.nn.Parameter(torch.zeros(()))
                self.error = torchmetrics.MeanMetric()

            def datasets(self):
                samples = [(x, 3 * x) for x in torch.linspace(-1, 1, 8)]
                return samples, samples

            def loss(self, batch):
                return (self.slope * batch[0] - batch[1]).square().mean()

            def evaluate(self, batch):
                self.error.update(self.loss(batch))

            def scores(self):
                error = float(self.error.compute())
                self.error.reset()
                return {"error": error}
        ```
    """

    name: ClassVar[str]
    """The value of the config's `task`."""
    schema: ClassVar[type[Config]] = Config
    """The class of the config: a subclass of `Config` if the task has more keys."""
    ranked_by: ClassVar[str | None] = None
    """The one of the `scores` whose highest value picks `best.ckpt`. None keeps no such file."""
    predicts_as_base: ClassVar[bool] = False
    """A subclass sets it to say that its base class may load its runs. It is not inherited."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        if config.task not in ("", self.name):
            raise ValueError(f"The config is for the task {config.task!r}, not {self.name!r}.")
        check_config(config)
        self.config = dataclasses.replace(config, task=self.name)
        self.val_batch_size = config.train.batch_size
        self.last_scores: dict[str, float] = {}
        self._epoch_loss = MeanMetric(nan_strategy="disable")
        self._frozen: list[torch.nn.Module] = []

    @abc.abstractmethod
    def datasets(self) -> tuple[Any, Any]:
        """Makes the data sets. It is called once, before training.

        Returns:
            The training set and the validation set, each with a length. The second may be empty.
        """

    @abc.abstractmethod
    def loss(self, batch: Any) -> torch.Tensor:
        """Computes the loss of a training batch.

        Args:
            batch: Merged samples of the training set, on the device.

        Returns:
            The scalar to minimise.
        """

    @abc.abstractmethod
    def evaluate(self, batch: Any) -> None:
        """Adds a validation batch to the task's metrics.

        Args:
            batch: Merged samples of the validation set.
        """

    @abc.abstractmethod
    def scores(self) -> dict[str, float]:
        """Computes and resets the metrics. Every process calls it after a validation.

        Returns:
            Each score under the name by which it is logged and printed.
        """

    def build_octree(self, batch: Points) -> Octree:
        """Builds the octree of a batch, as deep as the config says.

        Args:
            batch: Merged clouds that lie in the cube [-1, 1].

        Returns:
            The octree, on the batch's device.
        """
        settings = self.config.octree
        octree = Octree(settings.depth, settings.full_depth, batch.batch_size, batch.device)
        with torch.autocast(self.device.type, enabled=False):
            octree.leaf_of_point = octree.build_octree(batch)
            octree.construct_all_neigh()
        return octree

    def train(self, mode: bool = True) -> Self:
        """As for any module, but frozen parts keep their statistics and apply no dropout."""
        super().train(mode)
        for module in self._frozen:
            module.eval()
        return self

    def configure_gradient_clipping(self, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        """Lightning's hook: applies `optimizer.clip_norm`. Its own way refuses a fused AdamW."""
        if greatest := self.config.optimizer.clip_norm:
            torch.nn.utils.clip_grad_norm_(self.parameters(), greatest)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        """Lightning's hook: makes the optimiser and the schedule of `config.optimizer`."""
        optimizer = build_optimizer(self, self.config)
        steps = int(self.trainer.estimated_stepping_batches)
        schedule = build_schedule(optimizer, self.config, steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def on_train_epoch_start(self) -> None:
        """Lightning's hook: seeds the epoch, and sees to it that the last one is validated."""
        settings = self.config.train
        # Seeding each epoch gives a resumed run the same dropout without a stored generator.
        torch.manual_seed(derive_seed(settings.seed, self.current_epoch, self.global_rank))
        if self.current_epoch + 1 == settings.epochs:
            # The last epoch is validated even if `validate_every` does not divide their number.
            self.trainer.check_val_every_n_epoch = 1

    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int
    ) -> Any:
        """Lightning's hook: uploads `Points` without waiting for the last step, like a tensor."""
        is_gpu = device.type == "cuda"
        batch = apply_to_collection(batch, Points, Points.to, device, non_blocking=is_gpu)
        return super().transfer_batch_to_device(batch, device, dataloader_idx)

    def training_step(self, batch: Any, batch_index: int) -> torch.Tensor:
        """Lightning's hook: returns the `loss` of a batch, and adds it to the epoch's mean."""
        loss = self.loss(batch)
        # The default weight is a number, and uploading it would wait for the GPU.
        self._epoch_loss.update(loss.detach(), torch.ones_like(loss))
        return loss

    def on_train_epoch_end(self) -> None:
        """Lightning's hook: logs the epoch's mean loss, and stops the run if it is not finite."""
        # This runs before the checkpoint is written, so the last good one survives.
        loss = self._checked_loss()
        self._epoch_loss.reset()
        rate = self.trainer.optimizers[0].param_groups[0]["lr"]
        self._log_reduced({"train/loss": loss, "train/lr": rate})

    def on_validation_epoch_start(self) -> None:
        """Lightning's hook: stops a diverged run before its scores are computed."""
        if self._epoch_loss.update_called:
            self._checked_loss()

    def validation_step(self, batch: Any, batch_index: int) -> None:
        """Lightning's hook: calls `evaluate`, unless the batch only pads this process's share."""
        if batch is not None:
            self.evaluate(batch)

    def on_validation_epoch_end(self) -> None:
        """Lightning's hook: logs the `scores`, and keeps them as `last_scores`."""
        self.last_scores = self.scores()
        self._log_reduced({f"val/{name}": value for name, value in self.last_scores.items()})

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Lightning's hook: adds the config and the run's progress to the checkpoint."""
        checkpoint["ocnn"] = {
            "version": CHECKPOINT_VERSION,
            "config": shareable(dataclasses.asdict(self.config)),
            "task_class": describe_class(type(self)),
            "epochs_done": self.current_epoch + 1,
        }

    def _freeze(self) -> None:
        self._frozen = freeze(self, self.config.train.freeze)
        for module in self._frozen:
            module.eval()

    def _checked_loss(self) -> float:
        loss = self._epoch_loss.compute()
        if not loss.isfinite():
            raise diverged(f"The loss became {float(loss)}", self.current_epoch)
        return float(loss)

    def _check_batch_size(self) -> None:
        """Refuses a `train.batch_size` that `build_octree` would refuse once a batch is loaded."""
        full_depth = self.config.octree.full_depth
        held = max_batch_size(full_depth)
        most = held * find_processes(self.config.train).count
        if self.config.train.batch_size > most:
            raise ValueError(
                f"train.batch_size must be at most {most:,}, not {self.config.train.batch_size:,}: "
                f"it counts clouds, and an octree with octree.full_depth={full_depth} holds "
                f"{held:,}. Lower it{', or octree.full_depth' if held < max_batch_size(0) else ''}."
            )
        self.val_batch_size = min(self.val_batch_size, held)

    def _log_reduced(self, values: dict[str, float]) -> None:
        """Logs values that are already reduced over the processes."""
        shown = values.keys() & {"train/loss", "val/accuracy", "val/miou"}
        self.trainer.progress_bar_metrics.update({name: values[name] for name in sorted(shown)})
        for logger in self.loggers:
            logger.log_metrics({"epoch": self.current_epoch + 1, **values}, self.global_step)
            logger.save()
