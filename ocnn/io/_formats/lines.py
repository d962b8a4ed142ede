"""Text files: their encoding, and the lines of numbers in ASCII PLY, PCD, OFF, OBJ and STL."""

import codecs
import dataclasses
import math
import re
from collections.abc import Iterable

import charset_normalizer
import numpy as np

from ocnn._conventions import XYZ, canonical
from ocnn.io._errors import damaged, excerpt
from ocnn.io._fields import exact_integers, exceeds_float64, fits

# These two need a byte-order mark. Without one, a short table in a code page may pass for them.
_WIDE = ["utf_16", "utf_32"]
# Latin-1 accepts any bytes, so the numbers in a file of some other code page can still be read.
_ENCODINGS = ["ascii", "utf_8", *_WIDE, "cp1252", "latin_1"]

WINDOWS_NAN = re.compile(r"(?i)[-+]?(?:1[.,]#(?:IND|QNAN|SNAN)0*|nan\(\w*\))")
"""How programs built with Microsoft's C library print NaN."""

_LARGEST_ROUNDING = 0.005


def encoding_of(data: bytes) -> str:
    """The name of a codec that decodes all of `data`."""
    match = charset_normalizer.from_bytes(
        data,
        cp_isolation=_ENCODINGS,
        # A table is mostly digits and punctuation, which the default limit rejects as noise.
        threshold=math.inf,
        preemptive_behaviour=False,
    ).best()
    assert match is not None
    return match.encoding


def ascii_compatible(data: bytes) -> bytes:
    """Text with one byte for each ASCII character, and without a byte-order mark.

    UTF-16 and UTF-32 become UTF-8. Other encodings keep their bytes, so a copy keeps its comments.
    """
    if (encoding := encoding_of(data)) in _WIDE:
        data = data.decode(encoding).encode()
    return data.removeprefix(codecs.BOM_UTF8)


def parse_count(word: bytes, what: str) -> int:
    if not word.isdigit() or len(word) > 18:
        raise damaged(f"its header gives {excerpt(word)} as {what}")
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
        return damaged(f"line {self.numbers[row]} has {excerpt(self.texts[row])}, not {expected}")

    def row(self, row: int) -> list[float]:
        """The numbers in one line. A comma is a decimal mark, as some locales print it."""
        text = self.texts[row].replace(b",", b".")
        if b"#" in text or b"(" in text:
            text = re.sub(WINDOWS_NAN.pattern.encode(), b"nan", text)
        try:
            return [float(word) for word in text.split()]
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

    def declared(
        self, values: np.ndarray, positions: int | np.ndarray, dtype: np.dtype, name: str
    ) -> np.ndarray:
        """The `values` of word number `positions`, as the declared `dtype` if that is safe."""
        if dtype.kind in "iu" and exceeds_float64(values):
            places = np.broadcast_to(positions, len(self)).tolist()
            words = (text.split()[place] for text, place in zip(self.texts, places, strict=True))
            return exact_integers(words, values)
        # Exporters declare map coordinates and GPS times as "float", and print all their digits.
        if canonical(name) in XYZ:
            return values
        if dtype.kind != "f":
            return values.astype(dtype) if fits(dtype, values) else values
        with np.errstate(over="ignore", invalid="ignore"):
            narrow = values.astype(dtype)
            return values if (abs(narrow - values) > _LARGEST_ROUNDING).any() else narrow

    def with_column(self, positions: int | np.ndarray, labels: np.ndarray, newline: bytes) -> bytes:
        """The lines with a label as word number `positions`, which may be a new last word."""
        lines = []
        places = np.broadcast_to(positions, len(self)).tolist()
        # Nine digits tell any two float32 apart.
        pattern = b"%.9g" if labels.dtype.kind == "f" else b"%d"
        for text, place, label in zip(self.texts, places, labels.tolist(), strict=True):
            words = text.split()
            words[place : place + 1] = [pattern % label]
            lines.append(b" ".join(words) + newline)
        return b"".join(lines)
