"""The checkpoint file: Lightning's, with an "ocnn" entry for the version and the config."""

from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins import TorchCheckpointIO

from ocnn._atomic import replacing

CHECKPOINT_VERSION = 1


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Loads tensors and plain values only, so a checkpoint from a stranger runs no code."""
    with path.open("rb") as file:
        try:
            checkpoint = torch.load(file, map_location="cpu", weights_only=True)
        # A damaged archive fails in many ways, each with its own type.
        except Exception as error:
            raise ValueError(
                f"{path} is damaged, or is not a checkpoint written by `ocnn train`."
            ) from error
    if not isinstance(checkpoint, dict) or not isinstance(checkpoint.get("ocnn"), dict):
        raise ValueError(f"{path} is not a checkpoint written by `ocnn train`.")
    if (version := checkpoint["ocnn"].get("version")) != CHECKPOINT_VERSION:
        raise ValueError(
            f"{path} is a checkpoint of version {version!r}, and this ocnn reads version "
            f"{CHECKPOINT_VERSION}. Upgrade ocnn."
        )
    return checkpoint


class AtomicCheckpointIO(TorchCheckpointIO):
    """Renames within the folder; Lightning's own may copy across file systems, and be cut short."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        # A run holds the lock of its folder.
        with replacing(Path(path), locked=True) as stream:
            torch.save(checkpoint, stream)


class SaveCheckpoint(Checkpoint):
    """Writes one file, after every `every` epochs and after the last."""

    def __init__(self, path: Path, every: int) -> None:
        self.path, self.every = path, every

    def on_train_epoch_end(
        self, trainer: lightning.Trainer, pl_module: lightning.LightningModule
    ) -> None:
        done = trainer.current_epoch + 1
        if done % self.every == 0 or done == trainer.max_epochs:
            trainer.save_checkpoint(self.path, weights_only=False)
