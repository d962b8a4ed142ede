"""The bodies of ASCII PLY, PCD, OFF, OBJ and STL files: lines of numbers between blanks."""

import codecs
import dataclasses
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from ocnn.io._files import damaged


def read_unmarked(path: Path) -> bytes:
    """A file's bytes, without the byte-order mark or the UTF-16 that an editor may have added."""
    data = path.read_bytes()
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", "replace").encode()
    return data.removeprefix(codecs.BOM_UTF8)


def shown(text: bytes | str) -> str:
    """A piece of a file, short and escaped, for a message."""
    text = (text.decode(errors="replace") if isinstance(text, bytes) else text).strip()
    return repr(text if len(text) <= 60 else f"{text[:60]}...")


def parse_count(word: bytes, what: str) -> int:
    if not word.isdigit() or len(word) > 18:
        raise damaged(f"its header gives {shown(word)} as {what}")
    return int(word)


@dataclasses.dataclass(frozen=True)
class Lines:
    """Lines that are not blank, each with its number in the file."""

    texts: list[bytes]
    numbers: np.ndarray

    @classmethod
    def split(cls, data: bytes, first_number: int = 1) -> "Lines":
        """Drops comments, and the end-of-file mark of DOS."""
        lines = re.sub(rb"(?<!\S)#[^\r\n]*", b"", data).rstrip(b"\x1a").splitlines()
        every = cls(lines, np.arange(len(lines)) + first_number)
        return every.where(bool(line.strip()) for line in lines)

    def __len__(self) -> int:
        return len(self.texts)

    def __getitem__(self, span: slice) -> "Lines":
        return Lines(self.texts[span], self.numbers[span])

    def where(self, keep: Iterable[bool]) -> "Lines":
        rows = np.flatnonzero(np.fromiter(keep, bool, len(self)))
        return Lines([self.texts[row] for row in rows.tolist()], self.numbers[rows])

    def after(self, keyword: bytes) -> "Lines":
        """The rest of each line that starts with `keyword`, in any letter case."""
        start = re.compile(rb"\s*" + keyword.replace(b" ", rb"\s+") + rb"(?!\S)", re.IGNORECASE)
        found = self.where(start.match(text) is not None for text in self.texts)
        return Lines([start.sub(b"", text, count=1) for text in found.texts], found.numbers)

    def error(self, row: int, expected: str) -> ValueError:
        return damaged(f"line {self.numbers[row]} has {shown(self.texts[row])}, not {expected}")

    def row(self, row: int) -> list[float]:
        """The numbers in one line. A comma is a decimal mark, as some locales print it."""
        try:
            return [float(word) for word in self.texts[row].replace(b",", b".").split()]
        except ValueError:
            raise self.error(row, "numbers") from None

    def matrix(self, width: int, *, exact: bool = True) -> np.ndarray:
        """The float64 (N, width) numbers; unless `exact`, lines may have more."""
        if self.texts and self.texts[0].strip():
            try:
                matrix = np.loadtxt(self.texts, comments=None, ndmin=2, encoding="latin-1")
            except ValueError:
                pass  # The loop below reads what NumPy does not, or finds the line at fault.
            else:
                if matrix.shape == (len(self), width):
                    return matrix
        rows = []
        for row in range(len(self)):
            values = self.row(row)
            if len(values) < width or (exact and len(values) > width):
                raise self.error(row, f"{width} numbers")
            rows.append(values[:width])
        return np.array(rows, np.float64).reshape(len(self), width)

    def with_column(self, position: int, labels: np.ndarray, newline: bytes) -> bytes:
        """The lines with `labels` as their word number `position`, which may be a new last one."""
        lines = []
        for text, label in zip(self.texts, labels.tolist(), strict=True):
            words = text.split()
            words[position : position + 1] = [b"%d" % label]
            lines.append(b" ".join(words) + newline)
        return b"".join(lines)
