"""Matching the names of a file's fields with each other, and with those that a caller gives."""

import difflib
import re
from collections.abc import Iterable, Sequence

from ocnn._conventions import XYZ, canonical, snake_case
from ocnn.io._core.errors import NAME_THE_COLUMNS


def canonical_names(names: Sequence[str]) -> list[str]:
    """A distinct name for each of a file's fields.

    That is its canonical name, unless another field has it: beside "z", "elevation" stays as it is.
    """
    literal = {snake_case(name) for name in names}
    distinct: dict[str, None] = {}
    for position, name in enumerate(names, start=1):
        usual = canonical(name)
        if usual in literal or usual in distinct or not usual:
            usual = snake_case(name) or f"column_{position}"
        distinct[usual if usual not in distinct else f"{usual}_{position}"] = None
    if len(distinct) != len(names):
        raise ValueError(f"its field names cannot be told apart: {', '.join(names)}. Rename them.")
    return list(distinct)


def match_field(name: str, present: Iterable[str]) -> str | None:
    """The field that a caller's `name` means, if any. "column_4" means the fourth of any file."""
    present = list(present)
    for spelling in (snake_case(name), canonical(name)):
        if spelling in present:
            return spelling
    return {f"column_{i}": field for i, field in enumerate(present, start=1)}.get(snake_case(name))


def find_field(name: str, present: Iterable[str]) -> str:
    """Like `match_field`, but a missing field is an error that lists those present."""
    present = list(present)
    if (field := match_field(name, present)) is not None:
        return field
    message = f"no field {name!r}. Its fields are: {', '.join(present)}."
    if close := difflib.get_close_matches(canonical(name), present, n=1):
        message += f" Did you mean {close[0]!r}?"
    elif name in XYZ or any(field.startswith("column_") for field in present):
        message += f" In a table or an array, {NAME_THE_COLUMNS}."
    raise ValueError(message)


def check_writable(name: str) -> None:
    """Refuses a name that some header could not hold, or that a spreadsheet would evaluate."""
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,31}", name):
        raise ValueError(
            f"{name!r} cannot name a new field. "
            "Use up to 32 ASCII letters, digits and underscores, starting with a letter."
        )
