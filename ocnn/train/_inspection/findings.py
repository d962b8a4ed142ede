"""What is suspicious in a data set, in sentences with a remedy, and which fields can be trusted."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from ocnn._conventions import RGB, are_one_scale, usual_label_field
from ocnn.train._data import UNCLASSIFIED
from ocnn.train._inspection.classes import labels_of, lacks_las_ground
from ocnn.train._inspection.dataset import Dataset
from ocnn.train._inspection.summary import MEASUREMENTS, Summary, is_named_like_labels, joint_range

# Feet and metres differ by 3.3, and a survey's own tiles by far less.
_OTHER_UNITS = 2.5
_STRAY = 10
_NAMED = 3
PROJECT = "Project such files onto a map. If they are on one already, give --file-unit."
# In a forest where only the ground was classified, that may be a twentieth of the points.
_LEAST_LABELLED = 0.04

_NORMALS = ("nx", "ny", "nz")
# A point without a value in an input is left out of training, and gets no label.
_MOST_MISSING = 0.01
# 8-bit and 16-bit values differ by 257, and the brightest points of two scans by far less.
_OTHER_SCALE = 100


def find_suspicious(data: Dataset) -> list[str]:
    checks = (_files, _coordinates, _fields, _labels, _leaks)
    return [finding for check in checks for finding in check(data)]


def by_unfit_coordinates(files: Sequence[Summary]) -> dict[str, list[Summary]]:
    """The files whose coordinates are not lengths with z up, under the reason."""
    found: dict[str, list[Summary]] = {}
    for file in files:
        is_suspect = file.metadata.unit is None and _is_in_degrees(file)
        if fault := file.metadata.fault or "x and y seem to be in degrees" * is_suspect:
            found.setdefault(fault, []).append(file)
    return found


def _is_in_degrees(file: Summary) -> bool:
    """Whether x and y look like a longitude and a latitude, beside a height in metres or feet."""
    width = file.core[:2].max()
    return bool(abs(file.high[:2]).max() <= 360 and 0 < 200 * width < file.core[2] and width < 1)


def some(names: Sequence[object]) -> str:
    """The first few of `names`, and the number of the others."""
    more = f" and {len(names) - _NAMED:,} more" if names[_NAMED:] else ""
    return ", ".join(map(str, names[:_NAMED])) + more


def _naming(data: Dataset, files: Sequence[Summary]) -> str:
    return some([data.layout.name(file.path) for file in files])


def _files(data: Dataset) -> Iterator[str]:
    for path, cause in data.failed.items():
        yield f"{data.layout.name(path)} cannot be read: {cause}"
    yield from data.warnings
    by_reason: dict[str, list[str]] = {}
    for path, reason in data.unusable.items():
        by_reason.setdefault(reason, []).append(data.layout.name(path))
    for reason, names in by_reason.items():
        yield f"{some(names)}: {reason}, and so not used."
    if others := data.split("other"):
        yield f"{_naming(data, others)}: in the folder of no split, and so not used."


def _coordinates(data: Dataset) -> Iterator[str]:
    if holed := [file for file in data.files if file.points + file.withheld < file.rows]:
        count = sum(file.rows - file.points - file.withheld for file in holed)
        yield f"{_naming(data, holed)}: {count:,} rows have no coordinates, and are left out."
    if flagged := [file for file in data.files if file.withheld]:
        count = sum(file.withheld for file in flagged)
        yield f"{_naming(data, flagged)}: {count:,} points are withheld, and are left out."
    if stray := [f for f in data.files if (f.high - f.low).max() > _STRAY * f.core.max() > 0]:
        yield f"{_naming(data, stray)}: a few points lie far from all others. Remove them."
    for fault, files in by_unfit_coordinates(data.files).items():
        yield f"{_naming(data, files)}: {fault}. {PROJECT}"
    if data.task == "classification":
        return
    if all(4 * file.core[1] < file.core[::2].min() for file in data.files):
        yield "The clouds are flat along y. Training takes z to be up: if y is, swap the two."
    usual = data.spacing or 0
    spaced = [(file, file.spacing / usual) for file in data.files if file.spacing]
    if odd := [file for file, ratio in spaced if max(ratio, 1 / ratio) > _OTHER_UNITS]:
        yield (
            f"{_naming(data, odd)}: the points are {odd[0].spacing:.3g} apart, against {usual:.3g} "
            "in most files. If the units differ, convert them."
        )


def _fields(data: Dataset) -> Iterator[str]:
    used = data.usable("train") + data.usable("val")
    by_fault: dict[str, list[str]] = {}
    for name, fault in choose_fields(used, data.task != "classification")[1].items():
        by_fault.setdefault(fault, []).append(name)
    for fault, names in by_fault.items():
        yield f"{', '.join(names)}: unfit as input ({fault})."
    unnamed = {n for file in data.files for n in file.fields if n.startswith("column_")}
    unnamed.discard(data.label_field or "")
    if data.are_columns_guessed:
        yield f"The files have no header, and are read as --columns {','.join(data.columns or ())}."
    if unnamed:
        yield f"{some(sorted(unnamed))}: without a name, and so not used. Give --columns."


def _labels(data: Dataset) -> Iterator[str]:
    train, val = data.usable("train"), data.usable("val")
    in_train: set[object]
    in_val: set[object]
    if data.task == "classification":
        in_train, in_val = set(data.class_counts(train)), set(data.class_counts(val))
    elif data.task == "segmentation":
        in_train, in_val = set(data.counts(train)), set(data.counts(val))
        yield from _label_field(data)
        yield from _label_use(data, train + val)
    else:
        yield from _no_labels(data)
        return
    if unseen := sorted(in_val - in_train, key=str):
        yield f"Only the validation files have {some(unseen)}, which cannot be learnt."
    if val and (unscored := sorted(in_train - in_val, key=str)):
        yield f"Only the training files have {some(unscored)}, which will not be scored."


def _no_labels(data: Dataset) -> Iterator[str]:
    text = {name for file in data.files for name in file.columns if name not in file.fields}
    if named := sorted(filter(is_named_like_labels, text)):
        yield f"{some(named)}: text, but labels are whole numbers. Give each class a number."
    elif labels := data.counts(data.files):
        yield f"Every point has the label {next(iter(labels))}, as if none was ever classified."


def _label_field(data: Dataset) -> Iterator[str]:
    labelled = [file for file in data.files if labels_of(file, data.label_field)]
    chosen = {data.label_field or usual_label_field(file.path) for file in labelled}
    if "classification" in chosen and lacks_las_ground(labelled, data.label_field):
        yield (
            "The code 2 does not lie on the ground, so the labels are not taken for the classes "
            "of LAS. Name them in the config."
        )
    if guessed := [name for name in chosen if not is_named_like_labels(name)]:
        yield f"{guessed[0]}: taken for the labels. If they are elsewhere, give --label-field."
    varied = {n for file in labelled for n, found in file.labels.items() if len(found.counts) > 1}
    if others := sorted(filter(is_named_like_labels, varied - chosen)):
        yield f"{some(others)}: may be labels too. To train on them, give --label-field."


def _label_use(data: Dataset, files: Sequence[Summary]) -> Iterator[str]:
    found = [(file, labels) for file in files if (labels := labels_of(file, data.label_field))]
    if numbered := [file for file, labels in found if labels.number_objects]:
        yield (
            f"{_naming(data, numbered)}: most labels lie in one small place each, so they seem to "
            "be instance numbers and not classes. Name a field of classes with --label-field."
        )
    blank = set(data.convention.meaningless)
    if "classification" in {data.label_field or usual_label_field(file.path) for file in files}:
        blank |= {*UNCLASSIFIED}
    if not data.counts(files).keys() - blank:
        return  # They have a meaning of their own, then.
    shares = [
        (file, sum(n for label, n in labels.counts.items() if label not in blank) / file.points)
        for file, labels in found
    ]
    if bare := [(file, share) for file, share in shares if share < _LEAST_LABELLED]:
        marks = sorted(blank & data.counts([file for file, _ in bare]).keys())
        advice = f" If {some(marks)} there means 'not looked at', list it in data.ignore."
        yield (
            f"{_naming(data, [file for file, _ in bare])}: almost unlabelled, as at most "
            f"{max(share for _, share in bare):.1%} of the points have a class."
            + advice
            * bool(marks)
        )


def _leaks(data: Dataset) -> Iterator[str]:
    train, val = data.usable("train"), data.usable("val")
    first: dict[bytes, Path] = {}
    copies: dict[bool, list[str]] = {False: [], True: []}
    for file in train + val:
        if (twin := first.setdefault(file.digest, file.path)) != file.path:
            is_leak = data.layout.splits[twin] != data.layout.splits[file.path]
            copies[is_leak].append(f"{data.layout.name(file.path)} = {data.layout.name(twin)}")
    if copies[False]:
        yield f"These files have the same points, which count twice: {some(copies[False])}."
    if copies[True]:
        yield f"Both splits have the same points, so scores will be too high: {some(copies[True])}."
    if data.task != "segmentation" or not train:
        return
    lows, highs = np.array([(file.low[:2], file.high[:2]) for file in train]).swapaxes(0, 1)
    covered = []
    for file in val:
        low, high = file.low[:2], file.high[:2]
        shared = (np.minimum(highs, high) - np.maximum(lows, low)).clip(min=0).prod(1).max()
        # Scans in coordinates of their own all lie around the origin, wherever they were made.
        is_on_a_map = abs(low).max() > 100 * (high - low).max()
        is_copy = first[file.digest] != file.path
        if is_on_a_map and not is_copy and shared > (high - low).prod() / 4:
            covered.append(file)
    if covered:
        yield f"{_naming(data, covered)}: overlaps a training file, so scores may be too high."


def choose_fields(files: Sequence[Summary], whole_scenes: bool) -> tuple[list[str], dict[str, str]]:
    """The fields to use, and why each other measurement that varies is left out.

    Only what a sensor measures is chosen. Any other field may have been derived from the labels, as
    an instance number is, or may tell the files apart, as the time does.

    In a whole scene every measurement varies, which it need not do in a single object.
    """
    present = [name for name in MEASUREMENTS if any(name in file.fields for file in files)]
    varying = [n for n in present if (found := joint_range(files, n)).low < found.high]
    faults = {name: fault for name in varying if (fault := _fault(files, name, whole_scenes))}
    if any(labels.shown_by_colour for file in files for labels in file.labels.values()):
        faults |= {name: "the colours show the labels" for name in RGB if name in varying}
    return [name for name in varying if name not in faults], faults


def have_normals(files: Sequence[Summary]) -> bool:
    """Whether every file has normals, and not just columns of zeros in their place."""
    return all(not _gap(files, name) for name in _NORMALS) and all(
        any(file.fields[name].low or file.fields[name].high for name in _NORMALS) for file in files
    )


def _gap(files: Sequence[Summary], name: str) -> str | None:
    if lacking := [file for file in files if name not in file.fields]:
        return f"{lacking[0].path.name} lacks it"
    for file in files:
        if (missing := file.fields[name].missing) > _MOST_MISSING * file.points:
            return f"{missing:,} points of {file.path.name} have no value"
    return None


def _fault(files: Sequence[Summary], name: str, whole_scenes: bool) -> str | None:
    if gap := _gap(files, name):
        return gap
    if name == "intensity":
        for file in files:
            if not are_one_scale(file.metadata.intensity_limits):
                return f"the scans of {file.path.name} have it on different scales"
    if not whole_scenes:
        return None
    peaks = [max(-file.fields[name].low, file.fields[name].high) for file in files]
    faint, bright = files[peaks.index(min(peaks))], files[peaks.index(max(peaks))]
    if not min(peaks):
        return f"it is 0 throughout {faint.path.name}"
    # Training brings colours to one range, and intensities too where the formats state theirs.
    scales = [file.intensity_scale for file in files if file.intensity_scale]
    is_converted = name in RGB or (
        name == "intensity" and len(scales) == len(files) and len({*scales}) > 1
    )
    if max(peaks) > _OTHER_SCALE * min(peaks) and not is_converted:
        return (
            f"it reaches {max(peaks):g} in {bright.path.name}, "
            f"and only {min(peaks):g} in {faint.path.name}"
        )
    return None
