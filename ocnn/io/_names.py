"""One name for each field, however a file or a caller spells it."""

import difflib
import re
from collections.abc import Iterable, Sequence

XYZ = ("x", "y", "z")
NORMALS = ("nx", "ny", "nz")
RGB = ("red", "green", "blue")

_SPELLINGS = {
    "x": "easting east x_coord x_coordinate pos_x position_x point_x points_0",
    "y": "northing north y_coord y_coordinate pos_y position_y point_y points_1",
    "z": "elevation elev altitude z_coord z_coordinate pos_z position_z point_z points_2",
    "nx": "normal_x normalx",
    "ny": "normal_y normaly",
    "nz": "normal_z normalz",
    "red": "r diffuse_red",
    "green": "g diffuse_green",
    "blue": "b diffuse_blue",
    "label": "labels",
    "return_number": "returnnumber",
    "number_of_returns": "numberofreturns",
    "gps_time": "gpstime",
}
_USUAL = {spelling: name for name, others in _SPELLINGS.items() for spelling in others.split()}


def _plain(name: str) -> str:
    """`name` in lower case, with underscores between its words."""
    return re.sub(r"[\W_]+", "_", name.lower()).strip("_")


def canonical(name: str) -> str:
    """The usual name of a field: "X [m]" is "x", and CloudCompare's "scalar_Label" is "label"."""
    plain = _plain(re.sub(r"[(\[][^(\[]*[)\]]\s*$", "", name)).removeprefix("scalar_")
    plain = re.sub(r"^([xyz])_(m|cm|mm|ft)$", r"\1", plain)
    return _USUAL.get(plain, plain)


def canonical_names(names: Sequence[str]) -> list[str]:
    """Distinct names for a file's fields. No field takes a name that another has in the file."""
    literal = {_plain(name) for name in names}
    distinct: dict[str, None] = {}
    for position, name in enumerate(names, start=1):
        usual = canonical(name)
        if usual in literal or usual in distinct or not usual:
            usual = _plain(name) or f"column_{position}"
        distinct[usual if usual not in distinct else f"{usual}_{position}"] = None
    if len(distinct) != len(names):
        raise ValueError(f"its field names cannot be told apart: {', '.join(names)}. Rename them.")
    return list(distinct)


def match(name: str, present: Iterable[str]) -> str | None:
    """The field that a caller's `name` means, if any. "column_4" means the fourth of any file."""
    present = list(present)
    for spelling in (_plain(name), canonical(name)):
        if spelling in present:
            return spelling
    return {f"column_{i}": field for i, field in enumerate(present, start=1)}.get(_plain(name))


def find(name: str, present: Iterable[str]) -> str:
    """Like `match`, but a missing field is an error that lists those present."""
    present = list(present)
    if (field := match(name, present)) is not None:
        return field
    message = f"no field {name!r}. Its fields are: {', '.join(present)}."
    if close := difflib.get_close_matches(canonical(name), present, n=1):
        message += f" Did you mean {close[0]!r}?"
    elif name in XYZ or any(field.startswith("column_") for field in present):
        message += " The columns of a table can be named with columns=[...]."
    raise ValueError(message)


def check_writable(name: str) -> None:
    """Refuses a name that some format's header could not hold, or a spreadsheet would evaluate."""
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,31}", name):
        raise ValueError(
            f"{name!r} cannot name a new field. "
            "Use up to 32 ASCII letters, digits and underscores, starting with a letter."
        )
