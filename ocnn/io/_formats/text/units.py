"""The units that a table states for its coordinates."""

import re
from collections.abc import Sequence
from pathlib import Path

from ocnn._conventions import named_length
from ocnn.io._core import IN_DEGREES, XYZ, Metadata, Request, canonical_names
from ocnn.io._formats.text.cells import BLANKS, comment_text, is_missing
from ocnn.io._formats.text.layout import UNIT, Layout, header_cells, layout_at_start


def metadata(path: Path, request: Request) -> Metadata:
    words = [word or "" for word in stated_units(path, request.columns)]
    x, y, z = map(named_length, words)
    if any(word.startswith(("deg", "°")) for word in words[:2]):
        return Metadata(vertical_unit=z, fault=IN_DEGREES)
    fault = "its header gives x and y different units" if x and y and x != y else None
    return Metadata(unit=x or y, vertical_unit=z, fault=fault)


def stated_units(path: Path, columns: Sequence[str] | None = None) -> list[str | None]:
    """The units of x, y and z in a table's header or in a row below it, in lower case.

    Only the start of the file is read. `columns` is what the table is read with. A table that
    cannot be understood states none, since reading it will give the cause.
    """
    try:
        layout = layout_at_start(path)
        header = layout.header.names if layout.header else []
        names = canonical_names(columns or header)
    except ValueError:
        return [None] * 3
    positions = [i for i, name in enumerate(names[: len(header)]) if name in XYZ]
    below = _row_of_units(layout, positions)
    units = {names[i]: _unit(header[i], below.get(i, "")) for i in positions}
    return [units.get(axis) for axis in XYZ]


def _row_of_units(layout: Layout, positions: list[int]) -> dict[int, str]:
    """The cells of the first line below the header that has a unit, by their columns."""
    for number, line in layout.above:
        cells = header_cells(comment_text(line) or line, layout.separator)
        units = [cell for cell in cells if UNIT.fullmatch(cell)]
        if layout.header and number > layout.header.number and units:
            # Between blanks, a column without a unit leaves no cell.
            if layout.separator == BLANKS and len(units) == len(positions):
                return dict(zip(positions, units, strict=True))
            if layout.separator != BLANKS or len(cells) == layout.width:
                return dict(enumerate(cells))
    return {}


def _unit(name: str, below: str) -> str | None:
    """What a column's name or the cell below it states. A known unit goes before other words."""
    brackets = re.findall(r"[(\[]([^(\[]*)[)\]]", name)
    endings = re.findall(r"[\W_]([a-zA-Z]+)$", name)
    stated = [" ".join(re.sub(r"[][()]", " ", text).lower().split()) for text in (*brackets, below)]
    known = [word.lower() for word in (*stated, *endings) if UNIT.fullmatch(word)]
    return next((word for word in known + stated if not is_missing(word)), None)
