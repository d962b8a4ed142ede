"""ScanNet v2 (Dai et al.): each scene's mesh and labels become `{train,val,test}/<scene>.ply`."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from layouts import Job, find_list, listed_names
from ocnn.io import read_points, write_points

COLORS = ("red", "green", "blue")


def jobs(raw: Path, output: Path) -> Iterator[Job]:
    folders = {"train": raw / "scans", "val": raw / "scans"}
    if (raw / "scans_test").is_dir():
        folders["test"] = raw / "scans_test"
    for split, folder in folders.items():
        for scene in listed_names(find_list(f"scannetv2_{split}.txt", raw)):
            yield Job(
                partial(convert, labelled=split != "test"),
                folder / scene / f"{scene}_vh_clean_2.ply",
                output / split / f"{scene}.ply",
            )


def convert(mesh: Path, destination: Path, labelled: bool) -> None:
    """Keeps the order of the vertices and the raw label ids, which a submission needs."""
    cloud = read_points(mesh, features=COLORS, normals=True)
    if labelled:
        label_file = mesh.with_suffix(".labels.ply")
        truth = read_points(label_file, labels="label")
        if truth.npt != cloud.npt:
            raise ValueError(
                f"{label_file} has {truth.npt:,} vertices, and its mesh has {cloud.npt:,}. "
                "Download both again."
            )
        cloud.labels = truth.labels
    write_points(destination, cloud, features=COLORS)
