"""Which files to validate on, where the folders do not say."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ocnn.train._config import DataConfig
from ocnn.train._data import find_files
from ocnn.train._inspection.classes import choose_classes
from ocnn.train._inspection.dataset import Dataset
from ocnn.train._inspection.summary import Summary

VAL_SHARE = 0.2
_FEWEST_POINTS_TO_DIVIDE = 100
_SEMANTIC_KITTI_VAL = "08"


class Holdout(NamedTuple):
    """The files of both splits, and whether `data.val_share` is what tells them apart."""

    train: list[Summary]
    val: list[Summary]
    is_share: bool = False


def hold_out(data: Dataset, files: Sequence[Summary]) -> Holdout:
    """Divides the files of a segmentation data set. Training divides a lone file by area."""
    if len(files) < 2:
        return Holdout(list(files), [], is_share=files[0].points >= _FEWEST_POINTS_TO_DIVIDE)
    drives = sorted({file.path.parent for file in files})
    is_share = len(drives) < 2 or any(file.path.suffix.lower() != ".bin" for file in files)
    if is_share:
        entries = data.layout.entries([file.path for file in files])
        config = DataConfig(str(data.layout.root), entries, [], val_share=VAL_SHARE)
        held = set(find_files(config, "val"))
    else:
        # Successive sweeps of a vehicle show the same things, so whole drives are held out.
        usual = [drive for drive in drives if drive.parent.name == _SEMANTIC_KITTI_VAL]
        chosen = usual or drives[:: -round(1 / VAL_SHARE)]
        held = {file.path for file in files if file.path.parent in chosen}
    train, val = _divided(files, held)
    classes, _ = choose_classes(data.counts(files), Counter(), data.convention)

    def has_every_class(counts: Counter[int]) -> bool:
        return all(any(counts[label] for label in labels) for labels in classes.values())

    if has_every_class(data.counts(train)):
        return Holdout(train, val, is_share)
    # A class would never be learnt, so only files are held out that the others can stand in for.
    counts, spared = data.counts(files), set[Path]()
    for file in reversed(files):
        if len(spared) < len(held) and has_every_class(rest := counts - data.counts([file])):
            counts = rest
            spared.add(file.path)
    return Holdout(*_divided(files, spared))


def _divided(files: Sequence[Summary], val: set[Path]) -> tuple[list[Summary], list[Summary]]:
    return [f for f in files if f.path not in val], [f for f in files if f.path in val]
