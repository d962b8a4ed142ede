"""Tables of text: XYZ, PTS, CSV and their like."""

from ocnn.io._formats.text.notes import is_note
from ocnn.io._formats.text.reading import header, read
from ocnn.io._formats.text.units import metadata
from ocnn.io._formats.text.writing import can_relabel, relabel, write

__all__ = ["can_relabel", "header", "is_note", "metadata", "read", "relabel", "write"]
