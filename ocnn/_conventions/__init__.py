"""What `ocnn.io` and its callers within ocnn must agree on: fields, coordinates and suffixes."""

from ocnn._conventions.coordinates import (
    HUGE,
    Extent,
    is_on_a_map,
    is_same_length,
    named_length,
    parse_unit,
    parse_units,
    unit_name,
)
from ocnn._conventions.fields import (
    LAS_INTENSITY,
    NORMALS,
    RGB,
    XYZ,
    Limits,
    are_one_scale,
    canonical,
    intensity_scale,
    snake_case,
)
from ocnn._conventions.suffixes import (
    FILE_TYPES,
    USUAL_LABEL_FIELDS,
    WRITABLE_SUFFIXES,
    FileType,
    file_type,
    is_las,
    is_mesh_format,
    is_point_suffix,
    label_places,
    labelled_path,
    takes_columns,
    usual_label_field,
    without_copc,
)
