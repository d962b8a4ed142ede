"""Triangles: from polygons, their normals, and points drawn on them."""

import itertools
from collections.abc import Sequence

import numpy as np

from ocnn._conventions import NORMALS, XYZ
from ocnn.io._errors import damaged
from ocnn.io._fields import Fields
from ocnn.io._tables import Table


def triangulate(lengths: np.ndarray, corners: np.ndarray, vertices: int) -> np.ndarray:
    """Splits each polygon into a fan about its first corner, giving int64 (T, 3).

    Args:
        lengths: The number of corners of each polygon.
        corners: The vertex indices of all polygons, one polygon after another.
        vertices: The number of vertices in the file.
    """
    counts = np.maximum(lengths - 2, 0)
    first = np.repeat(lengths.cumsum() - lengths, counts)
    second = first + 1 + np.arange(len(first)) - np.repeat(counts.cumsum() - counts, counts)
    triangles = np.stack([corners[first], corners[second], corners[second + 1]], axis=1)
    valid = (triangles >= 0) & (triangles < vertices) & (triangles == triangles.round())
    if not valid.all():
        raise damaged(f"a face refers to a vertex that is not among the {vertices:,} in the file")
    return triangles.astype(np.int64)


def flatten(polygons: Sequence[Sequence[float]]) -> tuple[np.ndarray, np.ndarray]:
    """The `lengths` and `corners` that `triangulate` takes."""
    corners = np.fromiter(itertools.chain.from_iterable(polygons), np.float64)
    return np.fromiter(map(len, polygons), np.int64), corners


def vertex_normals(mesh: Table) -> Fields:
    """Unit sums of the normals of each vertex's triangles, weighted by area; zero without any."""
    triangles, areas = _triangles_and_areas(mesh)
    sums = np.zeros((len(mesh.fields["x"]), 3))
    np.add.at(sums, triangles, areas[:, None])
    return _unit_normals(sums)


def sample_surface(
    mesh: Table, count: int, seed: int, blended: Sequence[str]
) -> tuple[Fields, np.ndarray]:
    """Draws `count` points uniformly by area.

    Returns their coordinates, their triangles' normals and the `blended` fields, interpolated;
    and for each point the corner with the largest weight, for fields that must not be blended.
    """
    triangles, areas = _triangles_and_areas(mesh)
    sizes = np.linalg.norm(areas, axis=1)
    if not 0 < sizes.sum() < np.inf:
        raise ValueError("its faces have no area to draw points from. Read it without samples=.")
    random = np.random.default_rng(seed)
    chosen = random.choice(len(triangles), count, p=sizes / sizes.sum())
    corners = triangles[chosen]
    weights = random.dirichlet(np.ones(3), count)
    fields = _unit_normals(areas[chosen])
    for name in {*XYZ, *blended} - {*NORMALS}:
        values = mesh.fields[name]
        blend = (values[corners] * weights).sum(axis=1)
        fields[name] = blend.astype(np.result_type(np.float32, values))
    return fields, corners[np.arange(count), weights.argmax(axis=1)]


def _triangles_and_areas(mesh: Table) -> tuple[np.ndarray, np.ndarray]:
    """The triangles, and for each a normal twice as long as its area; zero if not finite."""
    if mesh.triangles is None or not len(mesh.triangles):
        raise ValueError("it has no faces to draw points from. Read it without samples=.")
    with np.errstate(invalid="ignore", over="ignore"):
        xyz = np.stack([mesh.fields[axis] for axis in XYZ], axis=1).astype(np.float64)
        a, b, c = xyz[mesh.triangles.T]
        areas = np.cross(b - a, c - a)
        areas[~np.isfinite(np.linalg.norm(areas, axis=1))] = 0
    return mesh.triangles, areas


def _unit_normals(vectors: np.ndarray) -> Fields:
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    return dict(zip(NORMALS, (vectors / np.where(lengths > 0, lengths, 1)).T, strict=True))
