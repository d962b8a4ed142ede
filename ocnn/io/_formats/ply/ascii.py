"""The body of an ASCII PLY file: a line for each row."""

import dataclasses
import functools
from pathlib import Path

import numpy as np

from ocnn.io._core import Lines, check_rows
from ocnn.io._formats.ply.header import Element, Header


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


def split_ascii(data: bytes, header: Header) -> list[AsciiRows]:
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
