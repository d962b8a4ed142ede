"""What `ocnn.io` and its callers within ocnn must agree on: fields, suffixes, units and rows."""

from ocnn._conventions.fields import NORMALS, RGB, XYZ, canonical, snake_case
from ocnn._conventions.rows import HUGE, Extent, is_on_a_map
from ocnn._conventions.suffixes import (
    USUAL_LABEL_FIELDS,
    WRITABLE_SUFFIXES,
    is_las,
    is_mesh_format,
    is_point_suffix,
    label_places,
    labelled_path,
    takes_columns,
    usual_label_field,
    without_copc,
)
from ocnn._conventions.units import (
    LAS_INTENSITY,
    Limits,
    are_one_scale,
    intensity_scale,
    is_same_length,
    named_length,
    parse_unit,
    parse_units,
    unit_name,
)

__all__ = [
    "HUGE",
    "LAS_INTENSITY",
    "NORMALS",
    "RGB",
    "USUAL_LABEL_FIELDS",
    "WRITABLE_SUFFIXES",
    "XYZ",
    "Extent",
    "Limits",
    "are_one_scale",
    "canonical",
    "intensity_scale",
    "is_las",
    "is_mesh_format",
    "is_on_a_map",
    "is_point_suffix",
    "is_same_length",
    "label_places",
    "labelled_path",
    "named_length",
    "parse_unit",
    "parse_units",
    "snake_case",
    "takes_columns",
    "unit_name",
    "usual_label_field",
    "without_copc",
]
