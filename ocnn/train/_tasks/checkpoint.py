"""The checkpoint file: Lightning's, with an "ocnn" entry for the version and the config.

That entry also has "epochs_done", "task_class", and in best.ckpt "best", its score. Those of
classification and segmentation have "inputs", with the scales and the ranges of training, and
"held_out", the files that `data.val_share` chose. None holds an absolute path.
"""

import os
from pathlib import Path
from typing import Any

import torch

from ocnn.train._tasks.migration import CHECKPOINT_VERSION, upgrade

LAST_NAME, BEST_NAME = "last.ckpt", "best.ckpt"


def find_checkpoint(place: str | os.PathLike[str]) -> Path:
    """A file stands for itself, and a run's folder for its best checkpoint, or else its last."""
    place = Path(place).expanduser()
    if not place.is_dir():
        return place
    for name in (BEST_NAME, LAST_NAME):
        if (place / name).exists():
            return place / name
    runs = sorted(str(path.parent) for path in place.glob(f"*/{LAST_NAME}"))
    raise FileNotFoundError(
        f"{place} holds no {BEST_NAME} or {LAST_NAME}. Name a checkpoint, or the folder of a run"
        + (f", such as {runs[0]}." if runs else " that has saved an epoch.")
    )


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Loads tensors and plain values only, so a checkpoint from a stranger runs no code.

    One of an older version is returned in the form of the current one.
    """
    with path.open("rb") as file:
        try:
            checkpoint = torch.load(file, map_location="cpu", weights_only=True)
        # A damaged archive fails in many ways, each with its own type.
        except Exception as error:
            raise ValueError(
                f"{path} is damaged, or is not a checkpoint written by `ocnn train`. Name the "
                "folder of a run, or a .ckpt file in it."
            ) from error
    if not isinstance(checkpoint, dict) or not isinstance(checkpoint.get("ocnn"), dict):
        raise ValueError(f"{path} is not a checkpoint written by `ocnn train`.")
    if (version := checkpoint["ocnn"].get("version")) not in range(1, CHECKPOINT_VERSION + 1):
        raise ValueError(
            f"{path} is a checkpoint of version {version!r}, and this ocnn reads versions up to "
            f"{CHECKPOINT_VERSION}. Upgrade ocnn."
        )
    upgrade(checkpoint)
    return checkpoint
