"""The checkpoint file: Lightning's, with an "ocnn" entry for the version and the config.

Version 2 added `data.robust_heights` to the config, and "inputs", the ranges seen in training. It
may have "held_out", the files that `data.val_share` chose, and in best.ckpt "best", its score.
"""

import os
from pathlib import Path
from typing import Any

import torch

CHECKPOINT_VERSION = 2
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
    if version == 1:
        # Its network has learnt heights above the very lowest point.
        checkpoint["ocnn"]["config"]["data"]["robust_heights"] = False
        checkpoint["ocnn"]["version"] = CHECKPOINT_VERSION
    return checkpoint
