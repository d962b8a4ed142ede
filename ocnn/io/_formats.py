"""Which code serves which suffix."""

import dataclasses
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ocnn.io import _las, _numpy
from ocnn.io._table import Request, Table


@dataclasses.dataclass(frozen=True)
class Format:
    read: Callable[[Path, Request], Table]
    write: Callable[[BinaryIO, Table], None] | None = None
    relabel: Callable[[Path, BinaryIO, np.ndarray, str], None] | None = None
    """Copies a file that has the same `read`, keeping what a `Table` would lose."""
    label_field: str = "label"


def _las_format(compress: bool) -> Format:
    write = partial(_las.write, compress=compress)
    return Format(_las.read, write, partial(_las.relabel, compress=compress), "classification")


FORMATS = {
    ".las": _las_format(compress=False),
    ".laz": _las_format(compress=True),
    ".npy": Format(_numpy.read_npy, _numpy.write_npy),
    ".npz": Format(_numpy.read_npz, _numpy.write_npz, _numpy.relabel_npz),
}

SUFFIXES: tuple[str, ...] = tuple(FORMATS)
"""The suffixes that can be read, in lower case and with their dot."""


def format_of(path: Path) -> Format:
    if path.suffix.lower() not in FORMATS:
        raise ValueError(f"the suffix {path.suffix!r} is not one of {', '.join(SUFFIXES)}.")
    return FORMATS[path.suffix.lower()]
