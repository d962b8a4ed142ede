"""An opened point file: what it holds, and its rows a batch at a time."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Self

import numpy as np

from ocnn._conventions import XYZ, Extent, canonical, takes_columns
from ocnn.io._errors import PathLike, naming_errors
from ocnn.io._fields import Fields, find_field, match_field
from ocnn.io._formats import ARRAY_FOLDER, Format, format_of, is_point_source
from ocnn.io._metadata import Metadata
from ocnn.io._surface import sample_surface, vertex_normals
from ocnn.io._tables import (
    BATCH_POINTS,
    Header,
    Request,
    Selection,
    Stream,
    Table,
    joined,
    stream_of,
)


class PointFile:
    """A point file, as `open_points` gives it.

    Args:
        path: The file.
        request: How it is read. `open_points` passes it.
        stream: Rows that stand in for the file's own.

    Attributes:
        path: The file.
        fields: The name of each field, x, y and z included, in the file's order.
        stated_count: The number of records. It is more than `count` if an E57 file has records
            that are no points.
    """

    def __init__(self, path: Path, request: Request, stream: Stream | None = None) -> None:
        self.path, self._request = path, request
        with naming_errors(path):
            self._format = source_format(path, request.columns)
            self._state = _state(path)
            self._stream = stream or self._format.open(path, request)
        self.fields = tuple(self._stream.names)
        self.stated_count = self._stream.rows
        self._sound_fields: set[str] = set()
        for axis in XYZ:
            self.numeric_field(axis)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        """Nothing is left to close: each pass over `batches` closes what it has opened."""

    def __contains__(self, name: str) -> bool:
        """Whether the file has that field, under any of its spellings."""
        return match_field(name, self._names) is not None

    @property
    def count(self) -> int:
        """The number of rows in `batches`. An E57 file is read to find it."""
        return self._extent.rows if self._stream.drops_rows else self._stream.rows

    @property
    def bounds(self) -> np.ndarray:
        """The (2, 3) least and greatest coordinates, which are NaN without a point.

        They are those of a LAS header, unless it leaves them out. Other files are read once.
        """
        return self._extent.bounds if self._stream.bounds is None else self._stream.bounds

    @property
    def states_bounds(self) -> bool:
        """Whether `bounds` come from the header, which a careless program may have left stale."""
        return self._stream.bounds is not None

    @functools.cached_property
    def metadata(self) -> Metadata:
        """What `read_metadata` gives."""
        with naming_errors(self.path):
            return self._format.metadata(self.path, self._request)

    @property
    def faces(self) -> np.ndarray | None:
        """The (T, 3) vertex indices of a mesh that was opened with `faces=True`, or None."""
        triangles = self._stream.table.triangles if self._stream.table else None
        return triangles if triangles is not None and len(triangles) else None

    def batches(
        self,
        fields: Sequence[str] | None = None,
        *,
        size: int | None = None,
        labels: str | None = None,
    ) -> Iterator[dict[str, np.ndarray]]:
        """Reads the rows in their order. Each call starts at the first.

        Args:
            fields: The fields to read, in any spelling; by default all.
            size: The most rows in a batch; by default a million.
            labels: One more field, in which a LAS no-data value stays as it is and is not NaN.

        Returns:
            At least one batch, each with an array of shape (rows,) under the usual name of each
            field. A field of integers becomes floats in a batch where it lacks a value.

        Raises:
            ValueError: A field is missing, or the file is damaged. The message names the place.
        """
        if size is not None and size < 1:
            raise ValueError(f"size must be at least 1, not {size}.")
        names = [*self.fields] if fields is None else [*map(self.field, name_list(fields))]
        label_field = labels and self.field(labels)
        if label_field in names:
            label_field = None
        names = list(dict.fromkeys(filter(None, [*names, label_field])))
        return self._batches(Selection(names, size or BATCH_POINTS, fields is None, label_field))

    def field(self, name: str) -> str:
        """The usual name of the field that `name` means.

        Args:
            name: Any spelling.

        Raises:
            ValueError: The file has no such field. The message lists those that it has.
        """
        table = self._stream.table
        with naming_errors(self.path):
            if table and name not in self and canonical(name) in table.absent:
                raise ValueError(table.absent[canonical(name)])
            return match_field(name, self._names) or find_field(name, self.fields)

    def numeric_field(self, name: str) -> str:
        """Like `field`, but also refuses a field of text.

        Args:
            name: Any spelling.
        """
        field, table = self.field(name), self._stream.table
        with naming_errors(self.path):
            if table is None or table.column(field).dtype.kind in "fiub":
                return field
            found = table.first_text.get(field, f"the type {table.column(field).dtype}")
            raise ValueError(
                f"the field {name!r} must hold numbers, all written alike, but has {found}. "
                "Correct it, or choose another field."
            )

    def no_returns(self, batch: dict[str, np.ndarray]) -> np.ndarray:
        """The mask of the records of 0, 0, 0 in a scan on a map, which are shots without an echo.

        Args:
            batch: One of `batches`, with x, y and z.
        """
        zeros = (batch["x"] == 0) & (batch["y"] == 0) & (batch["z"] == 0)
        if not zeros.any():
            return zeros
        extent = Extent.of([batch]) if len(zeros) == self.stated_count else self._extent
        return zeros & extent.is_on_a_map

    def with_normals(self) -> "PointFile":
        """This file, with normals from its `faces` if it stores none."""
        table = self._stream.table
        if table is None or self.faces is None or "nx" in self.fields:
            return self
        return self._with(dataclasses.replace(table, fields=table.fields | vertex_normals(table)))

    def sampled(self, count: int, seed: int = 0, blended: Sequence[str] = ()) -> "PointFile":
        """Points that are drawn evenly from the `faces`, with their normals, in place of the rows.

        Args:
            count: The number of points.
            seed: Fixes which points are drawn.
            blended: The fields to interpolate. Others come from the corner of the largest weight.
        """
        table, blended = self._stream.table or Table({}), [*map(self.numeric_field, blended)]
        with naming_errors(self.path):
            drawn, corners = sample_surface(table, count, seed, blended)
        fields = {name: values[corners] for name, values in table.fields.items()}
        return self._with(Table(fields | drawn, first_text=table.first_text))

    def check_unchanged(self) -> None:
        """Raises a ValueError if the file is no longer the one that was opened."""
        if _state(self.path) != self._state:
            raise ValueError(f"{self.path}: it changed while it was being read. Try again.")

    @property
    def _names(self) -> list[str]:
        return [*self.fields, *self._stream.on_request]

    @functools.cached_property
    def _extent(self) -> Extent:
        return Extent.of(self.batches(XYZ))

    def _batches(self, selection: Selection) -> Iterator[Fields]:
        if self._stream.table is None:
            self.check_unchanged()
        with naming_errors(self.path):
            for batch in self._stream.batches(selection):
                yield {n: v.astype(v.dtype.newbyteorder("="), copy=False) for n, v in batch.items()}
        self._sound_fields.update(selection.names)

    def _with(self, table: Table) -> "PointFile":
        return PointFile(self.path, self._request, stream_of(table))

    def _whole(self, names: Sequence[str] | None = None, labels: str | None = None) -> Fields:
        size = None if self._stream.table is None else max(self.stated_count, 1)
        with naming_errors(self.path):
            return joined(self.batches(names, size=size, labels=labels))

    def _has_position(self, batch: Fields) -> np.ndarray:
        return np.logical_and.reduce([np.isfinite(batch[a]) for a in XYZ]) & ~self.no_returns(batch)


def open_points(
    path: PathLike, *, columns: Sequence[str] | None = None, faces: bool = False
) -> PointFile:
    """Opens a point file, to see what it holds and to read it a batch at a time.

    LAS, LAZ, COPC, E57 and binary PLY are read as the batches are asked for, so they may be larger
    than memory. Other formats are read here, once and whole.

    Args:
        path: A file with one of `SUFFIXES`, in any letter case, or a folder of NumPy arrays with
            a `coord.npy`.
        columns: A name for each column of a text file, a plain NumPy array or a `.bin` scan.
        faces: Whether to read the faces of a mesh too, which is then read whole.

    Returns:
        The file, with its `fields`, `count`, `bounds`, `metadata` and `batches()`.

    Raises:
        ValueError: The file is damaged or ambiguous.

    Example:
        >>> ocnn.io.write_points("scan.ply", ocnn.octree.Points(torch.rand(5, 3)))
        >>> file = ocnn.io.open_points("scan.ply")
        >>> file.fields, file.count, [len(batch["z"]) for batch in file.batches(["z"], size=2)]
        (('x', 'y', 'z'), 5, [2, 2, 1])
    """
    return PointFile(Path(path), Request(optional_names(columns), faces))


def read_header(path: PathLike) -> Header:
    """Tells how many names `columns=` needs for a table, without parsing its rows.

    Args:
        path: A text file, a NumPy array or an archive of them.

    Returns:
        The `width` of the table, and the `names` in the header of a text file. Each is None if the
        file does not say, or cannot be understood.

    Example:
        >>> from pathlib import Path
        >>> _ = Path("site.csv").write_text("X,Y,Z,Class\\n1.5,2,3,6\\n")
        >>> ocnn.io.read_header("site.csv")
        Header(width=4, names=['x', 'y', 'z', 'class'])
    """
    try:
        return source_format(Path(path), None).header(Path(path))
    except ValueError:
        return Header()  # Opening the file will give the cause.


def name_list(names: Sequence[str]) -> list[str]:
    """`names` as a list. A lone string is one name, and not a sequence of letters."""
    return [names] if isinstance(names, str) else list(names)


def optional_names(names: Sequence[str] | None) -> list[str] | None:
    return name_list(names) if names else None


def source_format(path: Path, columns: Sequence[str] | None) -> Format:
    """The format of a file that is about to be read, after the checks that all formats share."""
    if path.is_dir():
        if not is_point_source(path):
            raise IsADirectoryError(
                f"{path} is a folder without a coord.npy. Name a point file in it."
            )
        file_format = ARRAY_FOLDER
    else:
        size = path.stat().st_size
        file_format = format_of(path)
        if size == 0:
            raise ValueError("the file is empty. Copy or export it again.")
    if columns is not None:
        if not takes_columns(path):
            raise ValueError("this format names its own fields. Leave out columns=.")
        if len(set(columns)) < len(columns):
            raise ValueError("columns= repeats a name. Give each column its own.")
    return file_format


def _state(path: Path) -> tuple[int, int] | None:
    status = path.stat()
    return None if path.is_dir() else (status.st_size, status.st_mtime_ns)
