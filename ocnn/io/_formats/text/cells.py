"""The lines, cells and numbers of a table, as people and spreadsheets write them."""

import functools
import math
import re
from collections.abc import Generator
from pathlib import Path

from ocnn.io._formats.lines import WINDOWS_NAN

BLANKS = " "
"""As a separator: any run of white space."""

_LONGEST_LINE = 1 << 16
_MISSING = {"", "na", "n/a", "#n/a", "null", "none", "-"}
_QUOTED = r'"(?:[^"]|"")*+"'
# Spreadsheets write #N/A, #REF! and ##### into cells, so those do not start a comment.
_COMMENT = re.compile(r"\s*(?://|%|#(?!N/A|[A-Z/0]+[!?]|#{2,}\s*[,;|]?\s*[-+.\d]))[#/]*")
_OPEN_QUOTE = re.compile(r'(?:^|[,;\t|])"(?:[^"]|"")*+\Z')
# A byte-order mark, and what Windows-1252 makes of that of UTF-8 in a file that mixes the two.
_MARK = re.compile("^(?:\N{BYTE ORDER MARK}|\xef\xbb\xbf)")
# Maps the typographic minus to a plain one, and every mark that groups digits to a space.
_TO_ASCII = str.maketrans(
    {"\N{MINUS SIGN}": "-", "\N{RIGHT SINGLE QUOTATION MARK}": " ", "'": " "}
    | {"\N{NO-BREAK SPACE}": " ", "\N{NARROW NO-BREAK SPACE}": " ", "\N{THIN SPACE}": " "}
)


def numbered_lines(path: Path, encoding: str) -> Generator[tuple[int, str], None, None]:
    """Each line with its number and its ending. Line breaks inside quotes do not end a line."""
    with path.open(encoding=encoding, errors="replace", newline="") as stream:
        lines = enumerate(iter(functools.partial(stream.readline, _LONGEST_LINE), ""), start=1)
        for number, line in lines:
            if number == 1:
                line = _MARK.sub("", line)
            if '"' in line and line.count('"') % 2 and _OPEN_QUOTE.search(line):
                for _, more in lines:
                    line += more
                    if more.count('"') % 2 or len(line) >= _LONGEST_LINE:
                        break
                else:
                    raise ValueError(f"line {number} opens a quote that never ends. Close it.")
            if len(line) >= _LONGEST_LINE:
                raise ValueError(
                    f"line {number} is over {_LONGEST_LINE:,} characters long. "
                    "Save one point on each line, and close every quote."
                )
            yield number, line


def byte_order_mark(path: Path, encoding: str) -> str:
    """The mark that `numbered_lines` removes from the first line, or an empty string."""
    with path.open(encoding=encoding) as stream:
        return "".join(_MARK.findall(stream.read(3)))


def is_blank(line: str) -> bool:
    """Whether a line has no values. Spreadsheets write an empty row as its separators."""
    return not line.strip(' \t\r\n,;|"\x1a\0\f\N{NO-BREAK SPACE}\N{BYTE ORDER MARK}')


def comment_text(line: str) -> str | None:
    """What follows the comment sign, if the line is a comment."""
    sign = _COMMENT.match(line)
    return line[sign.end() :] if sign else None


def split(line: str, separator: str) -> list[str]:
    """The cells exactly as written, quotes and spaces included, so that a copy can keep them."""
    line = line.rstrip("\r\n\x1a")
    if separator == BLANKS:
        return re.findall(rf"{_QUOTED}(?!\S)|\S+", line) if '"' in line else line.split()
    if '"' not in line:
        return line.split(separator)
    mark = re.escape(separator)
    return re.findall(rf"( *{_QUOTED} *|[^{mark}]*){mark}", line + separator)


def unquote(cell: str) -> str:
    cell = cell.strip().lstrip("\N{BYTE ORDER MARK}")
    if len(cell) > 1 and cell[0] == cell[-1] and cell[0] in "\"'":
        return cell[1:-1].replace('""', '"').strip()
    return cell


def trimmed(cells: list[str]) -> list[str]:
    """The cells without their quotes, and without the empty ones at the end."""
    values = [unquote(cell) for cell in cells]
    while values and not values[-1]:
        values.pop()
    return values


def is_missing(value: str) -> bool:
    """Whether an unquoted cell stands for a value that is absent."""
    return value.lower() in _MISSING or WINDOWS_NAN.fullmatch(value) is not None


def to_number(value: str, decimal: str, grouped: bool = False) -> float | None:
    """The number in an unquoted cell, given the decimal mark; None if it is not clearly one.

    With the mark ".", "1,234.5" and "1,234,567" are numbers, but "1,234" is one only if the file
    is known to have `grouped` digits.
    """
    group = "," if decimal == "." else "."
    if group not in value and "_" not in value:
        try:
            return float(value.replace(decimal, "."))
        except ValueError:
            pass
    value = value.translate(_TO_ASCII)
    form = re.fullmatch(
        rf"([-+]?)(\d*|[1-9]\d{{0,2}}(?:[ {group}]\d{{3}})+)(?:[{decimal}](\d+))?([eEdD][-+]?\d+)?",
        value,
    )
    if form is None or not (form[2] or form[3]):
        return None
    sign, whole, fraction, exponent = form.groups("")
    if whole.count(group) == 1 and not fraction and not grouped:
        return None
    number = float(f"{sign}{re.sub('[ .,]', '', whole)}.{fraction}0e{exponent[1:] or 0}")
    return number if math.isfinite(number) else None
