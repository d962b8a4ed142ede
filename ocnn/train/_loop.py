"""The training loop."""

import contextlib
import logging
import signal
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.callbacks import TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from lightning.pytorch.utilities.exceptions import SIGTERMException

from ocnn import _backend
from ocnn._text import printable
from ocnn.train._builtin import task_named
from ocnn.train._checkpoint import AtomicCheckpointIO, SaveCheckpoint
from ocnn.train._config import Config
from ocnn.train._config_file import config_to_yaml
from ocnn.train._loaders import train_loader, val_loader
from ocnn.train._processes import Processes, find_processes
from ocnn.train._run_folder import claim, epochs_done
from ocnn.train._scores import format_scores
from ocnn.train._task import Task

CHECKPOINT_NAME = "last.ckpt"
_PRECISIONS: dict[str, Any] = {"bfloat16": "bf16-mixed", "float16": "16-mixed"}


def train(config: Config, task_type: type[Task] | None = None) -> Task:
    """Trains, or resumes from the checkpoint in `config.output`; a finished run is validated.

    `task_type` defaults to the task that the config names. Returns the trained task, whose
    `last_scores` are those of the last validation.
    """
    task_type = task_type or task_named(config.task)
    if not config.output:
        raise ValueError("output is not set. Name a folder for the checkpoint and the logs.")
    torch.manual_seed(config.train.seed)
    task = task_type(config)
    processes = find_processes(config.train)
    train_set, val_set = task.datasets()
    checkpoint = Path(config.output).expanduser() / CHECKPOINT_NAME
    leader = processes.rank == 0

    with claim(checkpoint.parent) if leader else contextlib.nullcontext(), _quiet_lightning():
        done = epochs_done(checkpoint, task.config)
        finished = done == config.train.epochs
        if leader:
            checkpoint.with_name("config.yaml").write_text(config_to_yaml(task.config), "utf-8")
            print(f"Backend: {_backend.describe(torch.device(processes.accelerator))}")
            print(f"Samples: {len(train_set)} for training, {len(val_set)} for validation")
            if done:
                print(f"Found {done} of {config.train.epochs} epochs in {printable(checkpoint)}")
        trainer = _trainer(task.config, processes, checkpoint, logs=not finished)
        val: Any = val_loader(val_set, task.val_batch_size, processes) if len(val_set) else []
        if not finished:
            batches = train_loader(train_set, config.train, processes, first_epoch=done)
            resume = checkpoint if done else None
            try:
                # A step is bound by the host, and a process has one GPU, so handing each backward
                # pass to another thread gains nothing and can halve the host's speed.
                with torch.autograd.set_multithreading_enabled(False):
                    trainer.fit(task, batches, val, ckpt_path=resume, weights_only=True)
            except SIGTERMException:
                # Lightning's own exit status is 0, which a job scheduler takes for success.
                raise SystemExit(128 + signal.SIGTERM) from None
        elif len(val_set):
            trainer.validate(task, val, ckpt_path=checkpoint, verbose=False, weights_only=True)
    if leader and task.last_scores:
        print(f"Validation after epoch {config.train.epochs}:\n{format_scores(task.last_scores)}")
    return task.eval()


def _trainer(
    config: Config, processes: Processes, checkpoint: Path, logs: bool
) -> lightning.Trainer:
    settings, several = config.train, processes.count > 1
    on_gpu = processes.accelerator == "cuda"
    # Each start has its own logs/version_N, so a resumed run overwrites nothing.
    csv = CSVLogger(checkpoint.parent, "logs")
    board = TensorBoardLogger(checkpoint.parent, "logs", csv.version, default_hp_metric=False)
    callbacks: list[lightning.Callback] = [SaveCheckpoint(checkpoint, settings.checkpoint_every)]
    if settings.progress_bar:
        callbacks.append(_ProgressBar())
    return lightning.Trainer(
        accelerator=processes.accelerator,
        devices=processes.per_host,
        num_nodes=processes.count // processes.per_host,
        strategy="ddp" if several else "auto",
        # Named, or Lightning would take a lone process inside a SLURM job for one of many.
        plugins=[
            TorchElasticEnvironment() if several else LightningEnvironment(),
            AtomicCheckpointIO(),
        ],
        precision=_PRECISIONS.get(settings.precision) if on_gpu else None,
        sync_batchnorm=settings.sync_batchnorm and several,
        deterministic=settings.deterministic or None,
        max_epochs=settings.epochs,
        check_val_every_n_epoch=settings.validate_every,
        num_sanity_val_steps=0,
        use_distributed_sampler=False,
        logger=[csv, board] if logs else False,
        log_every_n_steps=1,
        callbacks=callbacks,
        enable_progress_bar=settings.progress_bar,
        enable_model_summary=False,
        default_root_dir=checkpoint.parent,
    )


class _ProgressBar(TQDMProgressBar):
    def get_metrics(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        metrics = super().get_metrics(*args, **kwargs)
        metrics.pop("v_num", None)
        return metrics

    def on_train_epoch_start(self, trainer: lightning.Trainer, *args: Any) -> None:
        super().on_train_epoch_start(trainer, *args)
        epoch = f"Epoch {trainer.current_epoch + 1}/{trainer.max_epochs}"
        self.train_progress_bar.set_description(epoch)


@contextlib.contextmanager
def _quiet_lightning() -> Iterator[None]:
    """Hides Lightning's banners, and warnings of its that a user cannot act on."""
    loggers = [logging.getLogger(f"lightning.{part}") for part in ("pytorch", "fabric")]
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*does not have many workers|Total length of `list`")
        warnings.filterwarnings("ignore", module="lightning.pytorch.utilities._pytree")
        for logger in loggers:
            logger.setLevel(logging.WARNING)
        try:
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)
