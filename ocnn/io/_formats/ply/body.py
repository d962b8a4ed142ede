"""The body of a PLY file.

In ASCII each row is a line. Binary rows differ in size if their lists differ in length.
"""

import dataclasses
import functools
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import numpy as np

from ocnn.io._errors import check_rows, check_size, damaged
from ocnn.io._formats.lines import Lines
from ocnn.io._formats.ply.header import Element, Header, Property

_BLOCK_ROWS = 128
_CHECKED_FACES = 4096
_Length = TypeVar("_Length", int, np.ndarray)


@dataclasses.dataclass(frozen=True)
class AsciiRows:
    """The rows of one element. A `position` counts its properties from 0."""

    element: Element
    lines: Lines
    newline: bytes
    exact: bool
    """Whether a line with more numbers than the header declares is an error."""

    def scalars(self, position: int) -> np.ndarray:
        numbers, starts, words = self._parsed
        item, word = self.element.properties[position], words[position]
        return self.lines.declared(numbers[starts + word], word, item.dtype, item.name)

    def lists(self, position: int) -> tuple[np.ndarray, np.ndarray]:
        """The length of each row's list, and the values of all lists, one after another."""
        numbers, starts, words = self._parsed
        places = starts + words[position]
        lengths = numbers[places].astype(np.int64)
        first = np.repeat(places + 1 - (lengths.cumsum() - lengths), lengths)
        return lengths, numbers[first + np.arange(len(first))]

    def blocks(self, path: Path, size: int) -> list["AsciiRows"]:
        return [self]

    def content(self) -> bytes:
        return b"".join(text + self.newline for text in self.lines.texts)

    def with_scalars(self, position: int, values: np.ndarray) -> bytes:
        """The content with one property replaced, or with a new last one."""
        return self.lines.with_column(self._parsed[2][position], values, self.newline)

    @functools.cached_property
    def _parsed(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """All numbers, where each row starts among them, and the words at which its properties do.

        The last has shape (properties + 1, rows), and ends with the number of declared words.
        """
        count, width = len(self.lines), len(self.element.properties)
        if not self.element.has_lists:
            words = np.broadcast_to(np.arange(width + 1)[:, None], (width + 1, count))
            return self.lines.matrix(width).ravel(), np.arange(count) * width, words
        numbers: list[float] = []
        starts, places = [], []
        for row in range(count):
            values = self.lines.row(row)
            starts.append(len(numbers))
            places.append(self._words(row, values))
            numbers += values
        words = np.array(places, np.int64).reshape(count, width + 1).T
        return np.array(numbers), np.array(starts, np.int64), words

    def _words(self, row: int, values: list[float]) -> list[int]:
        words = [0]
        for item in self.element.properties:
            if words[-1] >= len(values):
                raise self.lines.error(row, "all that the header declares")
            length = values[words[-1]] if item.is_list else 0.0
            if not (length.is_integer() and 0 <= length < len(values) - words[-1]):
                raise self.lines.error(row, "the list that the header declares")
            words.append(words[-1] + 1 + int(length))
        if self.exact and words[-1] < len(values):
            raise self.lines.error(row, f"the {words[-1]} numbers that the header declares")
        return words


@dataclasses.dataclass(frozen=True)
class BinaryRows:
    """The rows of one element. A `position` counts its properties from 0."""

    element: Element
    data: bytes
    start: int
    end: int
    lengths: list[set[int]]
    """For each property, the lengths that its lists have. The set is empty for a scalar."""

    def scalars(self, position: int) -> np.ndarray:
        return self.first_values(position, self.element.properties[position].dtype)

    def lists(self, position: int) -> tuple[np.ndarray, np.ndarray]:
        """The length of each row's list, and the values of all lists, one after another."""
        item = self.element.properties[position]
        assert item.length_dtype is not None
        lengths = self.first_values(position, item.length_dtype).astype(np.int64)
        size = item.dtype.itemsize
        first = self._places(position) + item.length_dtype.itemsize
        first = np.repeat(first - (lengths.cumsum() - lengths) * size, lengths)
        return lengths, self._at_every_byte(item.dtype)[first + np.arange(len(first)) * size]

    def content(self) -> bytes:
        return self.data[self.start : self.end]

    def blocks(self, path: Path, size: int) -> Iterator["BinaryRows"]:
        """The rows, some at a time if they are all of one size. There is at least one block.

        They are read from the file, since the pages of a map stay in the process's memory.
        """
        if self._offsets is None:
            yield dataclasses.replace(self, data=self.content(), start=0, end=self.end - self.start)
            return
        with path.open("rb") as file:
            file.seek(self.start)
            for first in range(0, max(self.element.count, 1), size):
                count = min(size, self.element.count - first)
                data = file.read(count * self._offsets[-1])
                if len(data) < count * self._offsets[-1]:
                    raise damaged(f"it ends within its rows {first + 1:,} to {first + count:,}")
                element = dataclasses.replace(self.element, count=count)
                yield BinaryRows(element, data, 0, len(data), self.lengths)

    def with_scalars(self, position: int, values: np.ndarray) -> bytes:
        """The content with one property replaced, or with a new last one."""
        count, properties = self.element.count, self.element.properties
        old_size = properties[position].dtype.itemsize if position < len(properties) else 0
        old = np.frombuffer(self.data, "u1", self.end - self.start, self.start)
        new = np.ascontiguousarray(values).view("u1").reshape(count, values.itemsize)
        if self._offsets is not None and count:
            rows, at = old.reshape(count, -1), self._offsets[position]
            return np.hstack([rows[:, :at], new, rows[:, at + old_size :]]).tobytes()
        places = self._places(position) - self.start
        kept = np.delete(old, (places[:, None] + np.arange(old_size)).ravel())
        places = places - np.arange(count) * old_size
        return np.insert(kept, places.repeat(values.itemsize), new.ravel()).tobytes()

    @functools.cached_property
    def _offsets(self) -> list[int] | None:
        """Where each property starts in a row, and the row's size. None if the rows differ."""
        if any(len(lengths) > 1 for lengths in self.lengths):
            return None
        return _row_offsets(self.element, self.lengths)

    @functools.cached_property
    def _row_starts(self) -> np.ndarray:
        if self._offsets is not None:
            return self.start + np.arange(self.element.count) * self._offsets[-1]
        row = re.compile(_row_pattern(self.element, self.lengths), re.DOTALL)
        rows = row.finditer(self.data, self.start, self.end)
        return np.fromiter(map(re.Match.start, rows), np.int64, self.element.count)

    def _places(self, position: int) -> np.ndarray:
        """For each row, the byte of the file at which a property starts."""
        places = self._row_starts
        for item in self.element.properties[:position]:
            lengths = np.zeros(1, np.int64)
            if item.length_dtype is not None:
                lengths = self._at_every_byte(item.length_dtype)[places].astype(np.int64)
            places = places + _size(item, lengths)
        return places

    def first_values(self, position: int, dtype: np.dtype) -> np.ndarray:
        """The value with which a property starts in each row."""
        if self._offsets is None:
            return self._at_every_byte(dtype)[self._places(position)]
        first = self.start + self._offsets[position]
        return self._at_every_byte(dtype)[first : self.end : self._offsets[-1]]

    def _at_every_byte(self, dtype: np.dtype) -> np.ndarray:
        """A view whose item i is the value that starts at byte i of the file."""
        count = max(len(self.data) - dtype.itemsize + 1, 0)
        return np.ndarray(count, dtype, self.data, strides=(1,))


def split_body(
    data: bytes, header: Header, *, only_points: bool = False
) -> list[AsciiRows] | list[BinaryRows]:
    """The rows of each element, whose values are decoded only on demand."""
    if header.is_ascii:
        return _split_ascii(data, header)
    return _split_binary(data, header, only_points)


def _split_ascii(data: bytes, header: Header) -> list[AsciiRows]:
    lines = Lines.split(data[header.size :], len(header.lines) + 1)
    check_rows(sum(element.count for element in header.elements), "lines of data", len(lines))
    parts, start = [], 0
    for element in header.elements:
        # Some programs print a colour after the corners of a face without declaring it.
        exact = element is header.vertices()
        parts.append(
            AsciiRows(element, lines[start : start + element.count], header.newline, exact)
        )
        start += element.count
    return parts


def _split_binary(data: bytes, header: Header, only_points: bool) -> list[BinaryRows]:
    """Measures every element, since their total size shows whether the counts are right.

    With `only_points`, the list may end before a large mesh of mixed polygons. Measuring that takes
    several times as long as reading the points, and valid first faces show where the points end.
    """
    parts: list[BinaryRows] = []
    start, vertices = header.size, header.vertices()
    for element in header.elements:
        least = sum(_size(item, 0) for item in element.properties)
        what = f"rows of {element.name!r}"
        check_size(element.count, what, element.count * least, len(data) - start)
        rows = _equal_rows(data, start, element)
        may_stop = only_points and any(part.element is vertices for part in parts)
        if rows is None and may_stop and _is_large_mesh(data, start, element, vertices.count):
            return parts
        parts.append(rows or _unequal_rows(data, start, element))
        start = parts[-1].end
    if surplus := data[start:].rstrip(b"\0\r\n \x1a"):
        raise damaged(f"{len(surplus):,} bytes follow what its header declares")
    return parts


def _is_large_mesh(data: bytes, start: int, element: Element, vertex_count: int) -> bool:
    """Whether there are many faces, the first are valid, and the file has room for the rest."""
    if element.corners is None or element.count <= _CHECKED_FACES:
        return False
    first = _unequal_rows(data, start, dataclasses.replace(element, count=_CHECKED_FACES))
    lengths, corners = first.lists(element.corners)
    smallest = _row_offsets(element, [{min(seen, default=0)} for seen in first.lengths])[-1]
    return bool(
        lengths.min() >= 3
        and 0 <= corners.min() <= corners.max() < vertex_count
        and start + element.count * smallest <= len(data)
    )


def _equal_rows(data: bytes, start: int, element: Element) -> BinaryRows | None:
    """The rows if all their lists are as long as those of the first, as in a triangle mesh."""
    lengths: list[set[int]] = [set() for _ in element.properties]
    size = _walk(data, start, element, min(element.count, 1), lengths) - start
    rows = BinaryRows(element, data, start, start + element.count * size, lengths)
    if rows.end > len(data):
        return None
    for position, item in enumerate(element.properties):
        if item.length_dtype is not None:
            found = rows.first_values(position, item.length_dtype)
            # The short comparison spares a mesh of mixed polygons a pass over the whole file.
            if any((part != found[:1]).any() for part in (found[:_BLOCK_ROWS], found)):
                return None
    return rows


def _unequal_rows(data: bytes, start: int, element: Element) -> BinaryRows:
    """Finds the end of rows that can only be measured one after another.

    A regular expression made from the lengths seen so far skips a block of rows many times faster
    than a Python loop, which is left with the few blocks that have a new length.
    """
    lengths: list[set[int]] = [set() for _ in element.properties]
    end = _walk(data, start, element, element.count % _BLOCK_ROWS, lengths)
    block = None
    for _ in range(element.count // _BLOCK_ROWS):
        if block is not None and (found := block.match(data, end)):
            end = found.end()
        else:
            end = _walk(data, end, element, _BLOCK_ROWS, lengths)
            pattern = b"(?:%s){%d}+" % (_row_pattern(element, lengths), _BLOCK_ROWS)
            block = re.compile(pattern, re.DOTALL)
    return BinaryRows(element, data, start, end, lengths)


def _walk(data: bytes, at: int, element: Element, count: int, lengths: list[set[int]]) -> int:
    """The end of `count` rows. The lengths of their lists are added to `lengths`."""
    for _ in range(count):
        row = at
        for item, seen in zip(element.properties, lengths, strict=True):
            length = 0
            if (dtype := item.length_dtype) is not None:
                word = data[at : at + dtype.itemsize]
                length = int.from_bytes(word, "big" if dtype.str[0] == ">" else "little")
                seen.add(length)
            at += _size(item, length)
        if at > len(data):
            raise damaged(f"the row at byte {row:,} runs past the end of the file")
    return at


def _size(item: Property, length: _Length) -> _Length:
    """The bytes that a property takes in a row. For a scalar, `length` is 0."""
    first = item.dtype if item.length_dtype is None else item.length_dtype
    return first.itemsize + length * item.dtype.itemsize


def _row_offsets(element: Element, lengths: list[set[int]]) -> list[int]:
    pairs = zip(element.properties, lengths, strict=True)
    return [0, *itertools.accumulate(_size(item, max(seen, default=0)) for item, seen in pairs)]


def _row_pattern(element: Element, lengths: list[set[int]]) -> bytes:
    """A regular expression for one row whose lists have any of `lengths`."""
    pattern = b""
    for item, seen in zip(element.properties, lengths, strict=True):
        size = item.dtype.itemsize
        if item.length_dtype is None:
            pattern += b".{%d}+" % size
        else:
            words = {n: np.array(n).astype(item.length_dtype).tobytes() for n in sorted(seen)}
            options = (re.escape(word) + b".{%d}+" % (n * size) for n, word in words.items())
            pattern += b"(?:%s)" % b"|".join(options)
    return pattern
