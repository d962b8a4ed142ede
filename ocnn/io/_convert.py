"""A labelled copy in another format than its source."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ocnn._conventions import LAS_INTENSITY, Limits, are_one_scale, intensity_scale
from ocnn.io._core import (
    Fields,
    NewLabels,
    Request,
    Table,
    colour_range,
    is_same_file,
    named_fields,
    rescale_colours,
    warn,
)
from ocnn.io._formats import FORMATS, Format
from ocnn.io._read import has_position, read_table


def convert(
    source: Path,
    destination: Path,
    new: NewLabels,
    origin: Format,
    target: Format,
    drop_nonfinite: bool,
) -> None:
    """Writes the source's fields, faces and coordinate system, and the new labels."""
    assert target.write is not None
    if is_same_file(source, destination.parent):
        raise ValueError(f"{destination} would become part of the input. Write somewhere else.")
    request = Request(columns=new.columns, triangles=True)
    table = read_table(source, request)
    fields, metadata = table.fields, origin.metadata(source, request)
    if target.colour_range and (old_range := colour_range(fields)):
        fields = rescale_colours(fields, old_range, target.colour_range)
    position = new.position(list(fields))
    fields = named_fields(new.set_in(fields).items())
    labels = list(fields)[position]
    if target is FORMATS[".las"]:
        if labels != "intensity" and "source_intensity" not in fields:
            fields |= _intensity_for_las(fields, metadata.intensity_limits)
        if drop_nonfinite and not (is_point := has_position(fields)).all():
            fields = {name: values[is_point] for name, values in fields.items()}
            count = int((~is_point).sum())
            warn(destination, f"{count:,} rows without coordinates are left out, as LAS has to.")
    target.write(destination, Table(fields, table.triangles, new_labels=labels, wkt=metadata.wkt))


def _intensity_for_las(fields: Fields, stated: Sequence[Limits]) -> Fields:
    """The intensity in the 16 bits that viewers show, and its own values if those differ."""
    values = fields.get("intensity")
    if values is None or values.dtype.kind not in "fiu":
        return {}
    parts: list[tuple[np.ndarray | slice, Sequence[Limits]]] = [(slice(None), stated)]
    if not are_one_scale(stated):
        scans = np.unique(fields["scan"][np.isfinite(values)])
        known = stated if len(scans) == len(stated) else [None] * len(scans)
        parts = [(fields["scan"] == i, [x] if x else []) for i, x in zip(scans, known, strict=True)]
    scaled = np.zeros(len(values), np.uint16)
    for rows, limits in parts:
        low, high = intensity_scale(values[rows], limits)
        share = np.nan_to_num((values[rows].astype(np.float64) - low) / (high - low)).clip(0, 1)
        scaled[rows] = (share * LAS_INTENSITY[1]).round()
    return {} if (scaled == values).all() else {"intensity": scaled, "source_intensity": values}
