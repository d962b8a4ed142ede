"""Points with normals on ShapeNet models (Chang et al.), sorted by their lists into splits."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from layouts import Job, find_list, listed_names
from ocnn.io import read_points, write_points


def autoencoder_jobs(raw: Path, output: Path) -> Iterator[Job]:
    for split in ("train", "test"):
        listing = find_list(f"{split}.txt", raw / "filelist")
        yield from _listed(listing, raw / "points.npz", output / split, normals=True)


def completion_jobs(raw: Path, output: Path) -> Iterator[Job]:
    for split in ("train", "test"):
        listing = find_list(f"filelist_{split}.txt", raw, raw / "filelist")
        yield from _listed(listing, raw / "shape.ply", output / split, normals=True)
    if (raw / "test.scans.ply").is_dir():
        listing = find_list("filelist_test_scans.txt", raw, raw / "filelist")
        yield from _listed(listing, raw / "test.scans.ply", output / "scans", normals=False)


def _listed(listing: Path, folder: Path, output: Path, normals: bool) -> Iterator[Job]:
    """`folder` ends in the suffix of its files. The list may give another suffix, or none."""
    for name in listed_names(listing):
        stem = re.sub(r"(?i)(\.(points|npz|ply))+$", "", name)
        source = folder / f"{stem}{folder.suffix}"
        yield Job(partial(convert, normals=normals), source, output / f"{stem}.ply")


def convert(source: Path, destination: Path, normals: bool) -> None:
    write_points(destination, read_points(source, normals=normals))
