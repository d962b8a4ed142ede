"""Generated scenes: houses, trees and cars on rolling ground. Lengths are in metres."""

import numpy as np

CLASSES = ("car", "ground", "tree", "house")
_SIDE, _PLOTS = 32.0, 3
_POINTS_PER_SQUARE_METRE = 14


def make_scene(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """(N, 3) points, and (N,) indices into CLASSES."""
    ground = rng.uniform(0, _SIDE, (_count(_SIDE**2), 3)) * [1, 1, 0]
    parts = [(ground, "ground")]
    makers = {"house": _house, "tree": _tree, "car": _car}
    for plot, kind in enumerate(rng.permutation(np.resize(list(makers), _PLOTS**2))):
        center = (np.array(divmod(plot, _PLOTS)) + rng.uniform(0.42, 0.58, 2)) * _SIDE / _PLOTS
        angle = rng.uniform(0, 2 * np.pi)
        cos, sin = np.cos(angle), np.sin(angle)
        turn = np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]])
        parts.append((makers[kind](rng) @ turn + [*center, 0], kind))
    xyz = np.concatenate([points for points, _ in parts])
    xyz[:, 2] += 0.6 * np.sin(xyz[:, :2] / 6 + rng.uniform(0, 2 * np.pi, 2)).sum(1)
    labels = np.concatenate([np.full(len(points), CLASSES.index(kind)) for points, kind in parts])
    return xyz + rng.normal(0, 0.03, xyz.shape), labels


def _count(area: float) -> int:
    return int(area * _POINTS_PER_SQUARE_METRE)


def _box(rng: np.random.Generator, size: np.ndarray) -> np.ndarray:
    """The walls and the top of a box that stands on the origin."""
    faces = []
    for axis, side in ((0, 0), (0, 1), (1, 0), (1, 1), (2, 1)):
        face = rng.uniform(size=(_count(size.prod() / size[axis]), 3))
        face[:, axis] = side
        faces.append(face)
    return (np.concatenate(faces) - [0.5, 0.5, 0]) * size


def _house(rng: np.random.Generator) -> np.ndarray:
    size = rng.uniform([5, 4, 3], [8, 6, 6])
    xyz = _box(rng, size)
    ridge = rng.uniform(0, 2.5)
    xyz[:, 2] *= 1 + ridge / size[2] * (1 - abs(2 * xyz[:, 1] / size[1]))
    return xyz


def _tree(rng: np.random.Generator) -> np.ndarray:
    radius, trunk_height = rng.uniform([1.5, 1.5], [3, 3.5])
    crown = rng.normal(size=(_count(4 * np.pi * radius**2), 3))
    crown *= rng.uniform(0.7, 1, (len(crown), 1)) / np.linalg.norm(crown, axis=1, keepdims=True)
    trunk = rng.uniform([-0.15, -0.15, 0], [0.15, 0.15, trunk_height + 0.5], (60, 3))
    return np.concatenate([radius * crown + [0, 0, trunk_height + radius], trunk])


def _car(rng: np.random.Generator) -> np.ndarray:
    size = rng.uniform([3.8, 1.7, 0.6], [4.8, 2, 0.8])
    body, cabin = _box(rng, size), _box(rng, size * [0.5, 0.9, 0.8])
    cabin[:, 2] += size[2]
    xyz = np.concatenate([body, cabin])
    xyz[:, 2] += 0.3
    return xyz
