"""LAS and LAZ, through laspy."""

from ocnn.io._formats.las.copying import relabel
from ocnn.io._formats.las.reading import open_stream, read_metadata
from ocnn.io._formats.las.writing import write
