"""Which fields of the files the network is given."""

from collections.abc import Sequence

from ocnn._conventions import RGB, are_one_scale
from ocnn.train._inspection.summary import MEASUREMENTS, Summary, joint_range

_NORMALS = ("nx", "ny", "nz")
# A point without a value in an input is left out of training, and gets no label.
_MOST_MISSING = 0.01
# 8-bit and 16-bit values differ by 257, and the brightest points of two scans by far less.
_OTHER_SCALE = 100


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
