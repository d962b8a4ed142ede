"""Tells a table of points from the notes and lists that data sets keep under the same suffixes."""

import re
from pathlib import Path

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
    if _DOCUMENT.fullmatch(path.stem):
        return True
    if path.name in _KITTI_TABLES and path.with_name("velodyne").is_dir():
        return True
    try:
        if 0 < path.stat().st_size <= _LARGEST_NOTE:
            detect_layout(path)
    except NoRowsError as error:
        return not error.names_coordinates
    except (ValueError, OSError):
        pass  # Reading the file will give the cause.
    return False
