"""The lines, cells and numbers of a table that a person or a spreadsheet has saved."""

import codecs
import functools
import math
import re
from collections.abc import Generator
from pathlib import Path

BLANKS = " "
"""As a separator: any run of white space."""

_LONGEST_LINE = 1 << 16
_MARKED_ENCODINGS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_MISSING = {"", "na", "n/a", "#n/a", "null", "none", "-"}
_QUOTED = r'"(?:[^"]|"")*+"'
# A spreadsheet's error values, such as #N/A and #REF!, and its ##### are cells and not comments.
_COMMENT = re.compile(r"\s*(?://|%|#(?!N/A|[A-Z/0]+[!?]|#{2,}\s*[,;|]?\s*[-+.\d]))[#/]*")
_OPEN_QUOTE = re.compile(r'(?:^|[,;\t|])"(?:[^"]|"")*+\Z')
_SIGN_AND_GAPS = str.maketrans(
    {"\N{MINUS SIGN}": "-", "\N{RIGHT SINGLE QUOTATION MARK}": " ", "'": " "}
    | {"\N{NO-BREAK SPACE}": " ", "\N{NARROW NO-BREAK SPACE}": " ", "\N{THIN SPACE}": " "}
)


def encoding_of(path: Path) -> tuple[str, str]:
    """The codec and its error handler. Bytes of a legacy code page pass through unchanged."""
    with path.open("rb") as stream:
        start = stream.read(1024)
    encoding = next((e for mark, e in _MARKED_ENCODINGS.items() if start.startswith(mark)), None)
    if encoding is None and start.rstrip(b"\0").count(0) > len(start) / 50:
        # In UTF-16 every digit has a zero byte, and always on the same side.
        even, odd = start[::2].count(0), start[1::2].count(0)
        if max(even, odd) < len(start) / 4 or min(even, odd) > len(start) / 50:
            raise ValueError("it is not text. Check its suffix, or save it as CSV.")
        encoding = "utf-16-le" if odd > even else "utf-16-be"
    encoding = encoding or "utf-8"
    return encoding, "surrogateescape" if encoding.startswith("utf-8") else "replace"


def numbered_lines(path: Path) -> Generator[tuple[int, str], None, None]:
    """Each line with its ending. A quoted cell with line breaks in it stays in one."""
    encoding, errors = encoding_of(path)
    with path.open(encoding=encoding, errors=errors, newline="") as stream:
        lines = enumerate(iter(functools.partial(stream.readline, _LONGEST_LINE), ""), start=1)
        for number, line in lines:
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


def is_blank(line: str) -> bool:
    """Whether a line has no values. Spreadsheets write an empty row as its separators."""
    return not line.strip(' \t\r\n,;|"\x1a\0\f\N{NO-BREAK SPACE}\N{BYTE ORDER MARK}')


def comment_text(line: str) -> str | None:
    """What follows the comment sign, if the line is a comment."""
    sign = _COMMENT.match(line)
    return line[sign.end() :] if sign else None


def split(line: str, separator: str) -> list[str]:
    """The cells as they are written, with their quotes."""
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
    return value.lower() in _MISSING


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
    value = value.translate(_SIGN_AND_GAPS)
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
