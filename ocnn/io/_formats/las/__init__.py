"""LAS and LAZ, through laspy."""

from ocnn.io._formats.las.copying import relabel
from ocnn.io._formats.las.reading import stream
from ocnn.io._formats.las.system import metadata
from ocnn.io._formats.las.writing import write

__all__ = ["metadata", "relabel", "stream", "write"]
