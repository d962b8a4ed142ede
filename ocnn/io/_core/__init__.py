"""What all formats share: field names, tables of fields, errors, text and triangles."""

from ocnn._conventions import NORMALS, RGB, XYZ, canonical
from ocnn.io._core.colours import colour_range, rescale_colours
from ocnn.io._core.columns import column_names
from ocnn.io._core.decoding import ascii_compatible, encoding_of
from ocnn.io._core.errors import (
    NAME_THE_COLUMNS,
    PathLike,
    check_distinct,
    check_no_old_labels,
    check_rows,
    check_size,
    damaged,
    excerpt,
    is_same_file,
    naming_errors,
    warn,
)
from ocnn.io._core.lines import WINDOWS_NAN, Lines, parse_count
from ocnn.io._core.metadata import GEOCENTRIC, IN_DEGREES, Metadata, of_system
from ocnn.io._core.names import canonical_names, check_writable, find_field
from ocnn.io._core.surface import flatten, sample_surface, triangulate, vertex_normals
from ocnn.io._core.table import (
    CONFIDENCE,
    Fields,
    NewLabels,
    Request,
    Table,
    exact_integers,
    exceeds_float64,
    fits,
    from_records,
    label_column,
    named_fields,
    storable,
    to_records,
)

__all__ = [
    "CONFIDENCE",
    "GEOCENTRIC",
    "IN_DEGREES",
    "NAME_THE_COLUMNS",
    "NORMALS",
    "RGB",
    "WINDOWS_NAN",
    "XYZ",
    "Fields",
    "Lines",
    "Metadata",
    "NewLabels",
    "PathLike",
    "Request",
    "Table",
    "ascii_compatible",
    "canonical",
    "canonical_names",
    "check_distinct",
    "check_no_old_labels",
    "check_rows",
    "check_size",
    "check_writable",
    "colour_range",
    "column_names",
    "damaged",
    "encoding_of",
    "exact_integers",
    "exceeds_float64",
    "excerpt",
    "find_field",
    "fits",
    "flatten",
    "from_records",
    "is_same_file",
    "label_column",
    "named_fields",
    "naming_errors",
    "of_system",
    "parse_count",
    "rescale_colours",
    "sample_surface",
    "storable",
    "to_records",
    "triangulate",
    "vertex_normals",
    "warn",
]
