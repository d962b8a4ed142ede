"""The checkpoint file: Lightning's, with an "ocnn" entry for the version and the config.

That entry also has "epochs_done", "task_class", and in best.ckpt "best", its score. Those of
classification and segmentation have "inputs", with the scales and the ranges of training, and
"held_out", the files that `data.val_share` chose. None holds an absolute path.

The class is recorded since a run's weights would load into another, and give other results there.

Version 1 has no "inputs", and measured heights from the lowest point of all. Version 2 has each
field's least and greatest value, and the spacing. Neither records a unit or a subclass, and both
gave the network the mean in place of a value far from those of training. Both may hold
absolute paths, and took a crop of each file in turn.
"""

import os
from pathlib import Path
from typing import Any

import torch

from ocnn._conventions import RGB, canonical
from ocnn.train._config import shareable_name
from ocnn.train._data import Scales, white_above
from ocnn.train._tasks.likeness import FieldRange

LAST_NAME, BEST_NAME = "last.ckpt", "best.ckpt"

# These decide how a network is trained and scored, and not what it then makes of a cloud.
_TRAINING_MEMBERS = (
    *("datasets", "loss", "evaluate", "scores", "ranked_by"),
    *("training_step", "configure_optimizers", "configure_gradient_clipping", "optimizer_step"),
)
_TRAINING_HOOKS = ("on_train_", "on_before_", "on_after_backward", "on_validation_")

CHECKPOINT_VERSION = 3
# Real data has long tails, so version 1 passed values on up to this many standard deviations.
_USABLE_DEVIATIONS, _USUAL_DEVIATIONS = 1000, 20
# Without the spacing of training, these limits in voxels catch only gross mistakes.
_DENSEST, _SPARSEST = 1 / 10, 6.4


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


def describe_class(task_type: type) -> dict[str, str]:
    """The "name" of the class, and that of the one that it "predicts_as", which may be a base."""
    deciding = next(base for base in task_type.__mro__ if _changes_results(base))
    return {"name": _name(task_type), "predicts_as": _name(deciding)}


def check_class(checkpoint: Path, stored: dict[str, Any], task_type: type) -> None:
    """Refuses the run of a user's class as any other. A built-in one may go to a subclass."""
    # Checkpoints before version 3 do not say.
    recorded, given = stored.get("task_class"), describe_class(task_type)
    if not recorded or recorded["predicts_as"].startswith("ocnn."):
        return
    if recorded["predicts_as"] != given["predicts_as"]:
        raise ValueError(
            f"{checkpoint} is a run of the class {recorded['name']}, and would give other results "
            f"as {given['name']}. Name its class, with --task-type FILE.py:{recorded['name']} or "
            f"in Python with task_type={recorded['name']}."
        )


def _name(task_type: type) -> str:
    # A user's module is left out, since it is `__main__` in one script and imported by the next.
    is_built_in = task_type.__module__.startswith("ocnn.train.")
    return f"{'ocnn.train.' * is_built_in}{task_type.__name__}"


def _changes_results(task_type: type) -> bool:
    return not vars(task_type).get("predicts_as_base") and any(
        name not in _TRAINING_MEMBERS
        and not name.startswith((*_TRAINING_HOOKS, "_abc_", "__annotate"))
        and (callable(member) or not name.startswith("__"))
        for name, member in vars(task_type).items()
    )


def upgrade(checkpoint: dict[str, Any]) -> None:
    """Changes the "ocnn" entry in place, unless it has the current version."""
    entry = checkpoint["ocnn"]
    if entry["version"] == 1:
        entry["config"]["data"]["robust_heights"] = False
    if entry["version"] < 3 and "feature_mean" in checkpoint["state_dict"]:
        entry["inputs"] = _inputs(
            entry.get("inputs", {}), entry["config"], checkpoint["state_dict"]
        )
    if entry["version"] < 3 and entry.get("held_out"):
        entry["held_out"] = list(map(shareable_name, entry["held_out"]))
    entry["config"]["tiles"].setdefault("draw", "files")
    entry["version"] = CHECKPOINT_VERSION


def _inputs(old: dict[str, Any], config: dict[str, Any], weights: dict[str, Any]) -> dict[str, Any]:
    names = config["data"]["fields"]
    means, deviations = (
        weights[f"feature_{key}"][: len(names)].tolist() for key in ("mean", "std")
    )
    bounds = zip(*old["fields"], strict=True) if old.get("fields") else [None] * len(names)
    bright = [
        mean + deviation
        for name, mean, deviation in zip(names, means, deviations, strict=True)
        if canonical(name) in RGB and mean > 0
    ]
    spacing, voxel_size = old.get("spacing"), config["octree"]["voxel_size"]
    if not spacing and voxel_size:
        spacing = [_DENSEST * voxel_size, _SPARSEST * voxel_size]
    return {
        "fields": [field._asdict() for field in map(_field, means, deviations, bounds)],
        "spacing": spacing,
        # The mean and one deviation can pass white a little, but are never near the next scale.
        "scales": Scales(white=white_above(max(bright) / 2) if bright else None)._asdict(),
    }


def _field(mean: float, deviation: float, bounds: tuple[float, float] | None) -> FieldRange:
    # By Cantelli's inequality, a twentieth of such a field lies above a third of this.
    least = abs(mean) / 7 if 3 * abs(mean) > deviation else 0.0
    if bounds is None:
        reach, greatest = _USABLE_DEVIATIONS * deviation, abs(mean) + _USUAL_DEVIATIONS * deviation
        return FieldRange(mean - reach, mean + reach, mean, mean, least, greatest, (), False)
    low, high = bounds
    return FieldRange(2 * low - high, 2 * high - low, mean, mean, least, max(-low, high))
