"""Colours, whose brightest value is 1, 255 or 65535 depending on the format."""

import numpy as np

from ocnn._conventions import RGB
from ocnn.io._core.table import Fields


def colour_range(fields: Fields) -> int | None:
    """The value that stands for full brightness, judged from the colours themselves.

    The format cannot tell, since many LAS files hold 8-bit colours and PLY allows any type. The
    result is None if there are no colours, if all are black, or if they are in no usual range.
    """
    if not all(name in fields and fields[name].dtype.kind in "fiu" for name in RGB):
        return None
    values = np.concatenate([fields[name] for name in RGB])
    values = values[np.isfinite(values)]
    if not values.any() or values.min() < 0:
        return None
    ranges = (1, 255, 65535) if values.dtype.kind == "f" else (255, 65535)
    return next((top for top in ranges if values.max() <= top), None)


def rescale_colours(fields: Fields, old_range: int, new_range: int) -> Fields:
    """`fields` with the colours in `new_range`: fractions if that is 1, else whole numbers."""
    if old_range == new_range == 1:
        return fields
    scaled = {}
    for name in (*RGB, "alpha"):
        values = fields.get(name)
        # Alpha is often stored in another range than the colours, and then stays as it is.
        if values is None or values.dtype.kind not in "fiu" or (values > old_range).any():
            continue
        if name == "alpha" and old_range > 255 and not (values > 255).any():
            continue
        values = values.astype(np.float64) * new_range / old_range
        scaled[name] = values if new_range == 1 else values.round()
    return fields | scaled
