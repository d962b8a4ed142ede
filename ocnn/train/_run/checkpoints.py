"""Saving the checkpoints of a run, so that a good one is never replaced by a broken one."""

import math
from pathlib import Path
from typing import Any, cast

import lightning
import torch
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins import TorchCheckpointIO
from torch.utils.hooks import RemovableHandle

from ocnn._support import replacing
from ocnn.train._run.folder import Best
from ocnn.train._tasks import (
    BEST_NAME,
    LAST_NAME,
    Task,
    diverged,
    has_finite_weights,
    in_eval_mode,
    is_stock_model,
)


class AtomicCheckpointIO(TorchCheckpointIO):
    """Replaces a checkpoint atomically. Lightning's own may copy it, and be cut short.

    The `storage_options` are further items for the checkpoint's "ocnn" entry.
    """

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        if storage_options:
            checkpoint["ocnn"] |= storage_options
        # A run holds the lock of its folder.
        with replacing(Path(path), locked=True) as stream:
            torch.save(checkpoint, stream)


class SaveCheckpoints(Checkpoint):
    """Writes last.ckpt every `every` epochs and at the end, and best.ckpt after a best validation.

    Neither is written if the run has diverged. The loss cannot show what an epoch's last step did
    to the weights, and weights can be finite yet so large that the scores overflow. So the last
    batch is run again with the new weights.
    """

    def __init__(self, folder: Path, every: int, best: Best | None) -> None:
        self.folder, self.every, self.best = folder, every, best
        self._score: float | None = None
        self._hook: RemovableHandle | None = None
        self._last_call: tuple[torch.nn.Module, Any, Any] | None = None

    def on_train_batch_start(
        self, trainer: lightning.Trainer, pl_module: lightning.LightningModule, *args: Any
    ) -> None:
        model: Any = getattr(pl_module, "model", None)
        # A stock model can be called once more without side effects. A task's own may have some.
        if trainer.is_last_batch and self._is_due(trainer) and is_stock_model(model):
            self._hook = model.register_forward_pre_hook(self._note_call, with_kwargs=True)

    def on_train_batch_end(self, *args: Any) -> None:
        if self._hook is not None:
            self._hook.remove()
            self._hook = None

    def on_validation_end(
        self, trainer: lightning.Trainer, pl_module: lightning.LightningModule
    ) -> None:
        task = cast(Task, pl_module)
        self._score = task.last_scores.get(task.ranked_by or "")

    def on_train_epoch_end(
        self, trainer: lightning.Trainer, pl_module: lightning.LightningModule
    ) -> None:
        score, self._score = self._score, None
        # Of equal scores the later wins, as it has been trained for longer. Only the first process
        # knows the best score from before a restart.
        to_beat = self.best.score if self.best else -math.inf
        is_best = trainer.strategy.broadcast(score is not None and score >= to_beat)
        if not (is_best or self._is_due(trainer)):
            return
        is_sound = self._scores_are_finite(trainer) and has_finite_weights(pl_module)
        if not trainer.strategy.reduce_boolean_decision(is_sound):
            raise diverged("The weights or their scores are not finite", trainer.current_epoch)
        # The best comes first, since a run that is killed between the two repeats this epoch.
        if is_best:
            self._save_best(trainer, Best(trainer.current_epoch + 1, float(score or 0)))
        if self._is_due(trainer):
            trainer.save_checkpoint(self.folder / LAST_NAME, weights_only=False)

    def _save_best(self, trainer: lightning.Trainer, best: Best) -> None:
        # Without the optimiser's state, it is a third of the size.
        options = {"best": best.score}
        trainer.save_checkpoint(self.folder / BEST_NAME, weights_only=True, storage_options=options)
        self.best = best

    def _is_due(self, trainer: lightning.Trainer) -> bool:
        done = trainer.current_epoch + 1
        return done % self.every == 0 or done == trainer.max_epochs

    def _note_call(self, model: torch.nn.Module, args: Any, kwargs: Any) -> None:
        self._last_call = model, args, kwargs

    @torch.no_grad()
    def _scores_are_finite(self, trainer: lightning.Trainer) -> bool:
        if self._last_call is None:
            return True
        (model, args, kwargs), self._last_call = self._last_call, None
        with in_eval_mode(model.modules()), trainer.precision_plugin.forward_context():
            # Not through a graph, which would have to be captured for this one call.
            output = type(model).forward(model, *args, **kwargs)
        return _is_finite(output)


def _is_finite(output: Any) -> bool:
    if isinstance(output, dict):
        return all(map(_is_finite, output.values()))
    return not isinstance(output, torch.Tensor) or bool(output.isfinite().all())
