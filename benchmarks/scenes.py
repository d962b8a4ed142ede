"""The point clouds: generated, or for the room and the LiDAR sweep read from a folder of scans."""

import functools
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

CHANNELS = 8
CLASSES = 20


class Batch(NamedTuple):
    points: Tensor  # (N, 3), inside (-1, 1)
    features: Tensor  # (N, CHANNELS)
    batch_id: Tensor  # (N, 1)
    labels: Tensor  # (N,)
    size: int
    depth: int

    def part(self, share: float) -> "Batch":
        """The first points of each cloud, which are a region of it and not a thinner sample."""
        counts = self.batch_id.flatten().bincount().tolist()
        rows = torch.arange(len(self.points), device=self.points.device).split(counts)
        kept = torch.cat([cloud[: math.ceil(share * len(cloud))] for cloud in rows])
        fields = self.points[kept], self.features[kept], self.batch_id[kept], self.labels[kept]
        return Batch(*fields, self.size, self.depth)


@functools.cache
def batch_of(scene: str, scans: str | None, device: str, quick: bool = False) -> Batch:
    """A scene with random features and labels. With `quick`, a few hundred points of it."""
    if quick and scene.startswith("sphere"):
        scene = "sphere5"
    clouds, depth = clouds_of(scene, Path(scans) if scans else None, device)
    if quick:
        clouds = [cloud[:300] for cloud in clouds[:2]]
    points = torch.cat(clouds)
    ids = [torch.full((len(cloud), 1), i, device=device) for i, cloud in enumerate(clouds)]
    rng = torch.Generator(device).manual_seed(0)
    features = torch.randn(len(points), CHANNELS, generator=rng, device=device)
    labels = torch.randint(CLASSES, (len(points),), generator=rng, device=device)
    return Batch(points, features, torch.cat(ids), labels, len(clouds), depth)


def clouds_of(scene: str, scans: Path | None, device: str) -> tuple[list[Tensor], int]:
    """The clouds of a scene, and the octree depth that goes with them."""
    if scene.startswith("sphere"):
        depth = int(scene.removeprefix("sphere"))
        return [_shell(depth, device)], depth
    if scene == "shapes":
        rng = torch.Generator().manual_seed(0)
        unit = torch.nn.functional.normalize(torch.randn(32, 8000, 3, generator=rng), dim=2)
        return list((unit * (0.3 + 0.6 * torch.rand(32, 1, 3, generator=rng))).to(device)), 6
    if scene == "room":
        metres = _scanned_room(scans) if scans else _generated_room()
        return _turned_copies(metres.to(device), voxel=0.02, depth=10), 10
    if scene in ("lidar", "sweep"):
        metres = _read_scans(scans, "lidar")[0] if scans else _generated_sweep()
        copies = _turned_copies(metres.to(device), voxel=0.05, depth=12)
        return copies if scene == "lidar" else copies[:1], 12
    raise ValueError(f"unknown scene {scene!r}")


def _read_scans(folder: Path, prefix: str) -> list[Tensor]:
    paths = sorted(folder.glob(f"{prefix}_*.npz"))
    if not paths:
        raise FileNotFoundError(f"{folder} holds no {prefix}_*.npz")
    return [torch.from_numpy(np.load(path)["points"]).float() for path in paths]


def _scanned_room(folder: Path) -> Tensor:
    """Indoor scans side by side, at a third of their density."""
    parts = _read_scans(folder, "indoor")
    parts = [p - p.amin(0) + torch.tensor([3.2 * i, 0, 0]) for i, p in enumerate(parts)]
    return torch.cat(parts)[::3]


def _generated_room() -> Tensor:
    """The faces of a room and of six pieces of furniture, with 2 mm of noise."""
    rng = torch.Generator().manual_seed(0)
    room = torch.tensor([2.8, 2.0, 1.8])
    boxes = [(torch.zeros(3), room)]
    for size in 0.2 + 0.4 * torch.rand(6, 3, generator=rng):
        corner = (room - size) * torch.rand(3, generator=rng) * torch.tensor([1, 1, 0])
        boxes.append((corner, size))
    faces = []
    for corner, size in boxes:
        for axis in range(3):
            unit = torch.rand(int(12_000 * size.prod() / size[axis]), 3, generator=rng)
            unit[:, axis].round_()
            faces.append(corner + size * unit)
    points = torch.cat(faces)
    points += 0.002 * torch.randn(points.shape, generator=rng)
    return points[points[:, 0].argsort()]


def _generated_sweep() -> Tensor:
    """One turn of a 64-beam scanner 1.7 m above flat ground, among walls 5 to 60 m away."""
    rng = torch.Generator().manual_seed(0)
    azimuth = torch.linspace(0, 2 * math.pi, 1920)[:, None]
    slope = torch.linspace(-24.8, 2.0, 64).deg2rad().tan()
    wall = (5 + 55 * torch.rand(60, 1, generator=rng) ** 2).repeat_interleave(32, 0)
    reach = torch.minimum(wall, torch.where(slope < 0, -1.7 / slope, math.inf))
    reach += 0.02 * torch.randn(reach.shape, generator=rng)
    return torch.stack([reach * azimuth.cos(), reach * azimuth.sin(), reach * slope], 2).view(-1, 3)


def _shell(depth: int, device: str) -> Tensor:
    """Centres of the cells in a spherical shell 1.25 cells thick."""
    radius = 2 ** (depth - 1)
    axis = torch.arange(2 * radius, device=device) - radius + 0.5
    plane = axis[:, None] ** 2 + axis**2
    slabs = []
    for xs in axis.split(32):
        distance = (xs[:, None, None] ** 2 + plane).sqrt()
        i, j, k = ((distance <= radius) & (distance >= radius - 1.25)).nonzero().unbind(1)
        slabs.append(torch.stack([xs[i], axis[j], axis[k]], 1))
    return torch.cat(slabs) / radius


def _turned_copies(metres: Tensor, voxel: float, depth: int) -> list[Tensor]:
    """Four copies of a scan, each turned about z by another angle."""
    unit = (metres - (metres.amax(0) + metres.amin(0)) / 2) / (voxel * 2 ** (depth - 1))
    copies = []
    for angle in (0.1, 0.5, 0.9, 1.3):
        c, s = math.cos(angle), math.sin(angle)
        x, y, z = unit.unbind(1)
        turned = torch.stack([c * x - s * y, s * x + c * y, z], 1)
        copies.append(turned[(turned.abs() < 0.999).all(1)])
    return copies
