"""Tells a table of points from the notes and lists that data sets keep under the same suffixes."""

import re
from pathlib import Path

from ocnn.io._core import XYZ, canonical
from ocnn.io._formats.text.layout import NoRowsError, detect_layout

# The other suffixes of tables, such as .xyz, are used for nothing but points.
_GENERAL_SUFFIXES = (".txt", ".csv", ".tsv")
_DOCUMENT = re.compile(
    r"(?i)(?:.*[\W_])?(?:read_?me|licen[cs]es?|copying|copyright|changelog|citation)(?:[\W_].*)?"
)
_KITTI_TABLES = ("calib.txt", "poses.txt", "times.txt")
# A larger file is taken for points unseen, so that listing a data set does not read all of it.
_LARGEST_NOTE = 1 << 20


def is_note(path: Path) -> bool:
    """Whether a file is documentation or a list. A faulty table is neither, so it gets an error."""
    if path.suffix.lower() not in _GENERAL_SUFFIXES:
        return False
    if path.name in _KITTI_TABLES and path.with_name("velodyne").is_dir():
        return True
    is_named_so = _DOCUMENT.fullmatch(path.stem) is not None
    try:
        if path.stat().st_size > _LARGEST_NOTE:
            return False
        layout = detect_layout(path) if path.stat().st_size else None
    except NoRowsError as error:
        return is_named_so or not error.names_coordinates
    except (ValueError, OSError):
        return is_named_so  # Reading any other file will give the cause.
    if layout is None or not is_named_so:
        return is_named_so
    # A README may hold a table of numbers, but "licence_area.csv" starts with its points.
    names = layout.header.names if layout.header else []
    if {*map(canonical, names)} >= {*XYZ}:
        return layout.first_row > 2
    return layout.first_row > 1 or 0 not in layout.numeric
