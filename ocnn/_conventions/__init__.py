"""What `ocnn.io` and its callers within ocnn must agree on: names of fields, and suffixes."""

from ocnn._conventions.fields import NORMALS, RGB, XYZ, canonical, snake_case
from ocnn._conventions.suffixes import (
    USUAL_LABEL_FIELDS,
    WRITABLE_SUFFIXES,
    is_las,
    is_point_suffix,
    labelled_path,
    takes_columns,
    usual_label_field,
    without_copc,
)

__all__ = [
    "NORMALS",
    "RGB",
    "USUAL_LABEL_FIELDS",
    "WRITABLE_SUFFIXES",
    "XYZ",
    "canonical",
    "is_las",
    "is_point_suffix",
    "labelled_path",
    "snake_case",
    "takes_columns",
    "usual_label_field",
    "without_copc",
]
