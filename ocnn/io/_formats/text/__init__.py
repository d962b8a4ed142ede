"""Tables of text: XYZ, PTS, CSV and their like."""

from ocnn.io._formats.text.reading import is_note, read, read_header, read_metadata
from ocnn.io._formats.text.writing import can_relabel, relabel, write
