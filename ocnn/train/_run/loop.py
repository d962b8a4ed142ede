"""The training loop, the command line of a script that runs it, and a trial of its steps."""

import argparse
import contextlib
import dataclasses
import logging
import signal
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from lightning.pytorch.utilities.exceptions import SIGTERMException

from ocnn._conventions import unit_name
from ocnn._runtime import describe
from ocnn._support import exit_on_error, override, printable
from ocnn.train._config import (
    Config,
    OctreeConfig,
    Processes,
    find_processes,
    is_import_path,
    is_stored_form,
    join_for_training,
    load_config,
    shareable,
)
from ocnn.train._data import Area, Scales, train_loader, val_loader
from ocnn.train._reports import format_scores
from ocnn.train._run.averaging import AverageWeights
from ocnn.train._run.checkpoints import AtomicCheckpointIO, SaveCheckpoints
from ocnn.train._run.folder import (
    Best,
    check_same_run,
    lock_folder,
    set_best_aside,
    stored_best,
    stored_run,
    with_open_settings_filled,
    write_config,
)
from ocnn.train._run.logs import (
    Board,
    DrawCurves,
    MetricsTable,
    ProgressBar,
    WriteMetrics,
    progress_display,
)
from ocnn.train._tasks import (
    BEST_NAME,
    LAST_NAME,
    LabellingTask,
    Task,
    TaskType,
    check_class,
    check_network,
    describe_class,
    find_checkpoint,
    find_task,
    graphed_network,
    read_checkpoint,
    start_from,
)

_PRECISIONS: dict[str, Any] = {"bfloat16": "bf16-mixed", "float16": "16-mixed"}


def train(config: Config, task_type: TaskType = None) -> Task:
    """Trains a task, or resumes its run from the checkpoint in `config.output`.

    A run that has finished is only validated. A new one starts from the weights of `train.init`,
    if that is set. Under `torchrun`, every process calls this.

    Args:
        config: The settings, as `load_config` returns them.
        task_type: The task's class or its import path; by default the one that `config.task` names.

    Returns:
        The task as of the last epoch, in eval mode. Its `last_scores` are that epoch's.

    Raises:
        ValueError: A setting or a file is wrong, or the folder holds a run with other settings.
        FloatingPointError: Training diverged. The last good checkpoint is kept.
        OSError: A file cannot be read or written, or another run is using the folder.

    Example:
        ```python
        task = train(load_config("site.yaml", ["data.root=scans"]))
        print(task.last_scores["miou"])
        ```
    """
    task_type = find_task(task_type, config.task)
    if not config.output:
        raise ValueError("output is not set. Name a folder for the checkpoint and the logs.")
    folder = Path(config.output).expanduser()
    checkpoint = folder / LAST_NAME
    task, (train_set, val_set), notes = set_up(task_type, config, stored_run(checkpoint))
    config, processes = task.config, find_processes(config.train)
    is_main_process = processes.rank == 0
    # Lightning takes this from SLURM_PROCID, though the task of a SLURM job may be a run by itself.
    LightningEnvironment().set_global_rank(processes.rank)

    with (
        lock_folder(folder) if is_main_process else contextlib.nullcontext(),
        _quiet_lightning(),
        graphed_network(task, config.train.cuda_graphs, config.train.deterministic),
    ):
        # It is read again, since another run may have saved it before this one had the lock.
        if stored := stored_run(checkpoint):
            check_class(checkpoint, stored, task_type)
            check_same_run(checkpoint, stored, config)
        done = stored["epochs_done"] if stored else 0
        finished = done == config.train.epochs
        best = stored_best(folder, config) if stored and is_main_process else None
        if is_main_process:
            print(f"Backend: {describe(torch.device(processes.accelerator))}")
            print(f"Samples: {len(train_set)} for training, {len(val_set)} for validation")
            if isinstance(task, LabellingTask) and task.scales.unit:
                print(f"Unit of length: {unit_name(task.scales.unit)}")
            if isinstance(task, LabellingTask) and task.held_out:
                print(printable(_describe_held_out(task.held_out, task.held_out_area)))
            if stored:
                notes = _describe_progress(checkpoint, stored, task)
            for note in notes:
                print(printable(note))
            if not finished:
                print(f"Settings: {printable(write_config(folder, config))}")
                if best is None:
                    set_best_aside(folder)
        saver = SaveCheckpoints(folder, config.train.checkpoint_every, best)
        trainer = _trainer(config, processes, saver, logs=not finished)
        val: Any = val_loader(val_set, task.val_batch_size, processes) if len(val_set) else []
        join_for_training(processes)
        if not finished:
            batches = train_loader(train_set, config.train, processes, first_epoch=done)
            resume = checkpoint if done else None
            try:
                # The CPU limits the speed of a step, and a process has only one GPU, so running
                # the backward pass in another thread gains nothing and can halve the speed.
                with torch.autograd.set_multithreading_enabled(False):
                    trainer.fit(task, batches, val, ckpt_path=resume, weights_only=True)
            except SIGTERMException:
                # Lightning's own exit status is 0, which a job scheduler takes for success.
                raise SystemExit(128 + signal.SIGTERM) from None
        elif len(val_set):
            trainer.validate(task, val, ckpt_path=checkpoint, verbose=False, weights_only=True)
    if is_main_process and task.last_scores:
        print(f"Validation after epoch {config.train.epochs}:\n{format_scores(task.last_scores)}")
        if saver.best:
            print(printable(_describe_best(folder, task, saver.best)))
    return task.eval()


def main(task_type: type[Task], argv: Sequence[str] | None = None) -> None:
    """Runs the command line `CONFIG [key=value ...]` of a script that trains one task.

    A mistake in the config or the data ends the process with a message and status 1.

    Args:
        task_type: The class of the task to train.
        argv: The arguments; by default those of the process.

    Example:
        ```python
        if __name__ == "__main__":
            main(MyTask)
        ```
    """
    parser = argparse.ArgumentParser(description=f"Train a network for {task_type.name}.")
    parser.add_argument("config", help="a YAML file")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="as in train.epochs=5")
    with exit_on_error(parser.prog):
        args = parser.parse_args(argv)
        train(load_config(args.config, args.overrides, task_type.schema), task_type)


def set_up(
    task_type: type[Task], config: Config, stored: dict[str, Any] | None
) -> tuple[Task, tuple[Any, Any], list[str]]:
    """The task with its first weights, its data sets, and lines on where the weights are from."""
    # A resumed run has its own weights, and does not need the file of `train.init` any more.
    origin = base = None
    if config.train.init and not stored:
        try:
            origin = find_checkpoint(config.train.init)
            base = read_checkpoint(origin)
        except FileNotFoundError as error:
            raise FileNotFoundError(f"train.init: {error}") from error
    config = with_open_settings_filled(config, stored, base["ocnn"] if base else None)
    torch.manual_seed(config.train.seed)
    task = task_type(config)
    # Settings that the processes cannot follow are refused before any file is read.
    find_processes(config.train)
    if isinstance(task, LabellingTask):
        _inherit(task, stored, base["ocnn"] if base else None)
    # A task that leaves these keys alone may build no octree, and then has no limit.
    if config.octree != OctreeConfig():
        task._check_batch_size()
    check_network(task)
    task._freeze()
    datasets, notes = task.datasets(), []
    if base:
        heading = f"Starting from epoch {base['ocnn']['epochs_done']} of {origin}"
        notes += [heading, *(f"  {line}" for line in start_from(task, base))]
    if config.train.freeze:
        frozen = sum(weights.numel() for weights in task.parameters() if not weights.requires_grad)
        notes.append(f"Frozen: {frozen:,} of {sum(p.numel() for p in task.parameters()):,} weights")
    return task, datasets, notes


def _inherit(
    task: LabellingTask, stored: dict[str, Any] | None, base: dict[str, Any] | None
) -> None:
    """Gives the task what its files must not decide anew."""
    if stored and "inputs" in stored:
        task.scales, held_out = Scales(**stored["inputs"]["scales"]), stored.get("held_out") or []
        root = task.config.data.root
        is_same_data = shareable(root) == shareable(stored["config"]["data"]["root"])
        if is_same_data or any(Path(root, name).expanduser().exists() for name in held_out):
            task.held_out = held_out
            task.held_out_area = stored.get("held_out_area") and Area(*stored["held_out_area"])
    elif base and "inputs" in base and (voxel_size := base["config"]["octree"]["voxel_size"]):
        # A config that repeats the lengths of the first run means them in that run's unit.
        is_repeated = voxel_size == task.config.octree.voxel_size
        task.scales = Scales(base["inputs"]["scales"]["unit"] if is_repeated else None)


def _describe_progress(checkpoint: Path, stored: dict[str, Any], task: Task) -> list[str]:
    config, name = task.config, describe_class(type(task))["name"]
    done, root = stored["epochs_done"], stored["config"]["data"]["root"]
    lines = [f"Found {done} of {config.train.epochs} epochs in {checkpoint}"]
    if not is_stored_form(root, config.data.root):
        lines.append(f"They were trained on data.root={root}, not on {config.data.root}")
    if (before := stored.get("task_class", {}).get("name", name)) != name:
        lines.append(f"They were trained as {before}, not as {name}")
    if done == config.train.epochs:
        lines.append(
            "The run is finished, so nothing is trained. To start another, set output=FOLDER. "
            f"To go on from its weights, also add {override('train.init', checkpoint)}"
        )
    return lines


def _describe_held_out(names: list[str], area: Area | None) -> str:
    if area:
        side = "at least" if area.is_above else "below"
        return (
            f"Held out: the part of {names[0]} where {'xy'[area.axis]} is {side} {area.limit:.9g}"
        )
    more = f" and {len(names) - 5:,} more" if names[5:] else ""
    return f"Held out: {', '.join(names[:5])}{more}"


def _describe_best(folder: Path, task: Task, best: Best) -> str:
    return (
        f"Best {task.ranked_by}: {best.score:.2f} after epoch {best.epoch}, in {folder / BEST_NAME}"
    )


def _trainer(
    config: Config, processes: Processes, saver: SaveCheckpoints, logs: bool
) -> lightning.Trainer:
    settings, several = config.train, processes.count > 1
    on_gpu = processes.accelerator == "cuda"
    # Each start has its own logs/version_N, so a resumed run overwrites nothing.
    table = MetricsTable(saver.folder)
    board = Board(saver.folder, "logs", table.version, default_hp_metric=False)
    callbacks: list[lightning.Callback] = [saver, WriteMetrics(table)]
    if logs:
        callbacks.append(DrawCurves(saver.folder, saver))
    if settings.ema_decay:
        callbacks.append(AverageWeights(settings.ema_decay))
    if settings.progress_bar:
        callbacks.append(progress_display())
    # A user's network may have layers that a step does not reach.
    strategy = "ddp_find_unused_parameters_true" if is_import_path(config.model.name) else "ddp"
    return lightning.Trainer(
        accelerator=processes.accelerator,
        devices=processes.per_host,
        num_nodes=processes.count // processes.per_host,
        strategy=strategy if several else "auto",
        # Unless it is given the environment, Lightning takes a lone process inside a SLURM job
        # for one of many.
        plugins=[
            TorchElasticEnvironment() if several else LightningEnvironment(),
            AtomicCheckpointIO(),
        ],
        precision=_PRECISIONS.get(settings.precision) if on_gpu else None,
        sync_batchnorm=settings.sync_batchnorm and several,
        deterministic=settings.deterministic or None,
        max_epochs=settings.epochs,
        accumulate_grad_batches=settings.accumulate,
        check_val_every_n_epoch=settings.validate_every,
        num_sanity_val_steps=0,
        use_distributed_sampler=False,
        logger=[table, board] if logs else False,
        log_every_n_steps=1,
        callbacks=callbacks,
        enable_progress_bar=any(isinstance(callback, ProgressBar) for callback in callbacks),
        enable_model_summary=False,
        default_root_dir=saver.folder,
    )


@contextlib.contextmanager
def _quiet_lightning() -> Iterator[None]:
    """Hides Lightning's banners, and warnings of its that a user cannot act on."""
    loggers = [logging.getLogger(f"lightning.{part}") for part in ("pytorch", "fabric")]
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*does not have many workers|Total length of `list`")
        warnings.filterwarnings("ignore", "GPU available but not used")  # The config said so.
        warnings.filterwarnings("ignore", r"Found \d+ module\(s\) in eval mode")  # They are frozen.
        warnings.filterwarnings("ignore", module="lightning.pytorch.utilities._pytree")
        for logger in loggers:
            logger.setLevel(logging.WARNING)
        try:
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)


@contextlib.contextmanager
def trial_steps(config: Config, device: torch.device) -> Iterator[Callable[[], None]]:
    """Yields a function that runs the network in training and in evaluation. Nothing is saved."""
    task, (train_set, _), _ = set_up(find_task(None, config.task), config, None)
    assert isinstance(task, LabellingTask)
    settings = task.config.train
    processes = dataclasses.replace(find_processes(settings), workers=0)
    batch = move_data_to_device(next(iter(train_loader(train_set, settings, processes, 0))), device)
    clouds = batch[0] if isinstance(batch, tuple) else batch  # A classifier's has labels too.
    task.to(device)

    def steps() -> None:
        with task._autocast(settings.precision):
            loss = task.train().loss(batch)
        loss.backward()
        with task._autocast(task._labelling_precision()), torch.no_grad():
            task.eval()(clouds)

    with graphed_network(task, settings.cuda_graphs, settings.deterministic):
        yield steps
