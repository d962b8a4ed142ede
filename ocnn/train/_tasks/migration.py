"""Checkpoints of earlier versions, in the form of the current one.

Version 1 has no "inputs", and measured heights from the lowest point of all. Version 2 has each
field's least and greatest value, and the spacing. Neither records a unit or a subclass, and both
gave the network the mean in place of a value far from those of training. Both may hold
absolute paths, and took a crop of each file in turn.
"""

from typing import Any

from ocnn._conventions import RGB, canonical
from ocnn.train._config import shareable_name
from ocnn.train._data import Scales, white_above
from ocnn.train._tasks.field_ranges import FieldRange

CHECKPOINT_VERSION = 3
# Real data has long tails, so version 1 passed values on up to this many standard deviations.
_USABLE_DEVIATIONS, _USUAL_DEVIATIONS = 1000, 20
# Without the spacing of training, these limits in voxels catch only gross mistakes.
_DENSEST, _SPARSEST = 1 / 10, 6.4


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
