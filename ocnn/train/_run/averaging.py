"""A moving average of the weights, which is what a run validates, saves and ends with."""

from collections import deque
from typing import Any, cast

import lightning
import torch
from torch import Tensor, nn

from ocnn._runtime import private
from ocnn.train._tasks import Task

_BATCHES_FOR_STATISTICS = 32


class AverageWeights(lightning.Callback):
    """Keeps an exponential moving average of the parameters over the steps.

    From the last step of an epoch that is validated or saved until the next epoch starts, the task
    holds the average, and this callback holds the weights that the optimiser works on. So a
    checkpoint's `state_dict` is the averaged model, and nothing that loads one needs to know.

    The two sets trade values and never tensors, since CUDA graphs refer to the tensors' memory.
    """

    def __init__(self, decay: float) -> None:
        self.decay = decay
        self._parameters: list[Tensor] = []
        self._buffers: list[Tensor] = []
        self._spare: list[Tensor] = []
        """The values that the task does not hold: those of the parameters, then of the buffers."""
        self._task_holds_average = False
        self._batches: deque[Any] = deque(maxlen=_BATCHES_FOR_STATISTICS)

    def on_train_start(self, trainer: lightning.Trainer, task: lightning.LightningModule) -> None:
        self._parameters = [p.detach() for p in task.parameters() if p.requires_grad]
        self._buffers = [b for norm in _norms(task) for b in norm.buffers(recurse=False)]
        held = self._parameters + self._buffers
        self._spare = [
            values.to(tensor.device, copy=True)
            for values, tensor in zip(self._spare or held, held, strict=True)
        ]

    def on_train_epoch_start(self, *args: Any) -> None:
        if self._task_holds_average:
            self._swap()

    def on_train_batch_end(
        self,
        trainer: lightning.Trainer,
        task: lightning.LightningModule,
        outputs: Any,
        batch: Any,
        batch_index: int,
    ) -> None:
        if (batch_index + 1) % trainer.accumulate_grad_batches == 0:
            # The divisor makes the shares of the steps so far sum to 1, as in Adam, so that the
            # random initial weights have none.
            share = (1 - self.decay) / (1 - self.decay**trainer.global_step)
            private.foreach_lerp_(self._spare[: len(self._parameters)], self._parameters, share)
        settings, done = cast(Task, task).config.train, trainer.current_epoch + 1
        if (
            done < settings.epochs
            and done % settings.validate_every
            and done % settings.checkpoint_every
        ):
            return
        self._batches.append(batch)
        if batch_index + 1 == trainer.num_training_batches:
            self._swap(keep_buffers=True)
            _measure_norms(trainer, cast(Task, task), self._batches)
            self._batches.clear()

    def state_dict(self) -> dict[str, Any]:
        return {"trained": self._spare}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._spare, self._task_holds_average = state_dict["trained"], True

    def _swap(self, keep_buffers: bool = False) -> None:
        held = self._parameters + self._buffers
        before = [torch.empty_like(tensor) for tensor in held]
        private.foreach_copy_(before, held)
        count = len(self._parameters if keep_buffers else held)
        private.foreach_copy_(held[:count], self._spare[:count])
        self._spare, self._task_holds_average = before, not self._task_holds_average


def _norms(task: nn.Module) -> list[Any]:
    return [
        m for m in task.modules() if isinstance(m, private.BatchNormBase) and m.track_running_stats
    ]


def _measure_norms(trainer: lightning.Trainer, task: Task, batches: deque[Any]) -> None:
    """Replaces the running statistics by those of the task's present weights on `batches`.

    The statistics of training belong to other weights, and so would an average of them.
    """
    norms: list[Any] = [norm for norm in _norms(task) if norm.training]
    if not norms:
        return
    before = [torch.stack([norm.running_mean, norm.running_var]) for norm in norms]
    private.foreach_zero_([b for norm in norms for b in norm.buffers(recurse=False)])
    # Another momentum, or turning gradients off, would need another CUDA graph than training's.
    for batch in batches:
        with trainer.precision_plugin.forward_context():
            task.loss(batch)
    for norm, old in zip(norms, before, strict=True):
        # A running mean that starts at 0 reaches only this share of its value.
        kept = 0.0 if norm.momentum is None else 1 - norm.momentum
        reached = 1 - kept ** norm.num_batches_tracked.double()
        new = torch.stack([norm.running_mean, norm.running_var]) / reached
        new = trainer.strategy.reduce(torch.where(reached > 0, new, old), reduce_op="mean")
        private.foreach_copy_([norm.running_mean, norm.running_var], list(new))
