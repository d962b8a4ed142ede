"""From the labels in the files to named classes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from ocnn._conventions import usual_label_field
from ocnn.train._inspection.summary import (
    MOST_GUESSED_LABELS,
    Labels,
    Summary,
    is_named_like_labels,
)

# The codes of LAS 1.4. Older versions use 8 and 12 as they are named here.
_LAS = {
    0: "never classified",
    1: "unclassified",
    2: "ground",
    3: "low vegetation",
    4: "medium vegetation",
    5: "high vegetation",
    6: "building",
    7: "low noise",
    8: "model key point",
    9: "water",
    10: "rail",
    11: "road surface",
    12: "overlap",
    13: "wire guard",
    14: "wire conductor",
    15: "transmission tower",
    16: "wire connector",
    17: "bridge deck",
    18: "high noise",
    19: "overhead structure",
    20: "ignored ground",
    21: "snow",
    22: "temporal exclusion",
}
# These say how a point was processed, and not what it is.
_LAS_IGNORED = {0, 7, 8, 12, 18, 20, 22}
_LAS_GROUND = 2

# The ids of a `.label` file. Those from 252 are the moving objects of a class.
_SEMANTIC_KITTI = {
    label: name
    for name, labels in {
        "unlabelled": [0],
        "outlier": [1],
        "car": [10, 252],
        "bicycle": [11],
        "bus": [13, 257],
        "motorcycle": [15],
        "on-rails": [16, 256],
        "truck": [18, 258],
        "other-vehicle": [20, 259],
        "person": [30, 254],
        "bicyclist": [31, 253],
        "motorcyclist": [32, 255],
        "road": [40],
        "parking": [44],
        "sidewalk": [48],
        "other-ground": [49],
        "building": [50],
        "fence": [51],
        "other-structure": [52],
        "lane-marking": [60],
        "vegetation": [70],
        "trunk": [71],
        "terrain": [72],
        "pole": [80],
        "traffic-sign": [81],
        "other-object": [99],
    }.items()
    for label in labels
}
_NO_DATA = {255, 65535}
# A class is too rare to learn if it has both fewer points and a smaller share than these.
_RARE_POINTS, _RARE_SHARE = 500, 0.001


@dataclass(frozen=True)
class Convention:
    """What the labels of a data set are taken to mean."""

    title: str | None
    names: dict[int, str]
    meaningless: set[int]

    def name(self, label: int) -> str:
        return self.names.get(label, f"class {label}")


def labels_of(file: Summary, field: str | None) -> Labels | None:
    """A file's labels in `field`, or with None in the usual field of its format."""
    return file.labels.get(field or usual_label_field(file.path))


def count_labels(files: Sequence[Summary], field: str | None) -> Counter[int]:
    counts: Counter[int] = Counter()
    for file in files:
        if labels := labels_of(file, field):
            counts.update(labels.counts)
    return counts


def choose_label_field(files: Sequence[Summary]) -> str | None:
    """The likeliest field with several labels. None stands for the usual field of each format."""
    names = dict.fromkeys(name for file in files for name in file.labels)
    sizes = {field: len(count_labels(files, field)) for field in (None, *names)}
    named = [field for field in sizes if field is None or is_named_like_labels(field)]
    varied = [field for field in named if sizes[field] > 1]
    varied = varied or [field for field in names if 1 < sizes[field] <= MOST_GUESSED_LABELS]
    # Of those that equally many files have, the first is taken.
    return max(
        varied, key=lambda field: sum(bool(labels_of(f, field)) for f in files), default=None
    )


def find_convention(files: Sequence[Summary], field: str | None) -> Convention:
    counts = count_labels(files, field)
    labelled = [file for file in files if labels_of(file, field)]
    fields = {field or usual_label_field(file.path) for file in labelled}
    if counts and all(file.path.suffix.lower() == ".bin" for file in labelled):
        if counts.keys() <= _SEMANTIC_KITTI.keys() and max(counts) > 1:
            return Convention("SemanticKITTI", _SEMANTIC_KITTI, {0, 1})
    elif "classification" in fields and not lacks_las_ground(labelled, field):
        return Convention("LAS", _LAS, _LAS_IGNORED)
    return Convention(None, {}, {label for label in counts if label < 0 or label in _NO_DATA})


def lacks_las_ground(files: Sequence[Summary], field: str | None) -> bool:
    """Whether the code of the ground is in use for something that seldom lies lowest."""
    counts = count_labels(files, field)
    lowest = sum((labels.lowest for f in files if (labels := labels_of(f, field))), Counter[int]())
    expected = lowest.total() * counts[_LAS_GROUND] / max(counts.total(), 1)
    # With only a few columns, the ground may miss the lowest place by chance.
    return expected >= 5 and lowest[_LAS_GROUND] < expected / 4


def choose_classes(
    train: Counter[int], val: Counter[int], convention: Convention
) -> tuple[dict[str, list[int]], dict[int, str]]:
    """The classes with their labels, and the labels to ignore with the reason for each."""
    labels = sorted(train.keys() | val.keys())
    per_name: Counter[str] = Counter()
    for label in labels:
        per_name[convention.name(label)] += train[label]
    fewest = min(_RARE_POINTS, _RARE_SHARE * train.total())
    classes: dict[str, list[int]] = {}
    # Where one class would be left, the labels that seem not to count must be the other one.
    for is_strict in (True, False):
        classes, ignored = {}, {}
        for label in labels:
            name = convention.name(label)
            if not per_name[name]:
                ignored[label] = "not in the training files"
            elif is_strict and label in convention.meaningless:
                ignored[label] = convention.names.get(label, "the usual mark for no label")
            elif is_strict and per_name[name] < fewest:
                ignored[label] = f"only {per_name[name]:,} training points"
            else:
                classes.setdefault(name, []).append(label)
        if len(classes) > 1:
            break
    return classes, ignored
