"""ModelNet40 (Wu et al.): `<class>/{train,test}/*.off` becomes points on each mesh's surface."""

import zlib
from collections.abc import Iterator
from pathlib import Path

from layouts import Job
from ocnn.io import read_points, write_points

SAMPLES = 8000
# The published recipe trains without these.
LEFT_OUT = {"cone_0117", "curtain_0066", "laptop_0104"}


def jobs(raw: Path, output: Path) -> Iterator[Job]:
    meshes = [mesh for split in ("train", "test") for mesh in raw.glob(f"*/{split}/[!.]*.off")]
    if not meshes:
        raise FileNotFoundError(
            f"{raw} holds no <class>/train/*.off. Name the folder that has the classes in it."
        )
    for mesh in sorted(meshes):
        if mesh.stem not in LEFT_OUT:
            yield Job(sample, mesh, output / mesh.relative_to(raw).with_suffix(".ply"))


def sample(mesh: Path, destination: Path) -> None:
    cloud = read_points(mesh, samples=SAMPLES, seed=zlib.crc32(mesh.name.encode()))
    cloud.centralize_scale(*cloud.bbox())
    cloud.points = cloud.points.float()
    write_points(destination, cloud)
