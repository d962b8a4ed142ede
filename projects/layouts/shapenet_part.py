"""ShapeNetPart (Yi et al.): `<synset>/*.txt` becomes `<category>/{train,test}/*.ply`."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from layouts import Job, checked_name, find_list
from ocnn.io import read_points, write_points


class Category(NamedTuple):
    synset: str
    labels: range
    """Its parts, among the 50 labels of the raw files."""
    epochs: int


CATEGORIES = {
    "airplane": Category("02691156", range(4), 300),
    "bag": Category("02773838", range(4, 6), 1800),
    "cap": Category("02954340", range(6, 8), 2400),
    "car": Category("02958343", range(8, 12), 600),
    "chair": Category("03001627", range(12, 16), 300),
    "earphone": Category("03261776", range(16, 19), 2000),
    "guitar": Category("03467517", range(19, 22), 600),
    "knife": Category("03624134", range(22, 24), 600),
    "lamp": Category("03636649", range(24, 28), 300),
    "laptop": Category("03642806", range(28, 30), 600),
    "motorbike": Category("03790512", range(30, 36), 1200),
    "mug": Category("03797390", range(36, 38), 1200),
    "pistol": Category("03948459", range(38, 41), 600),
    "rocket": Category("04099429", range(41, 44), 1800),
    "skateboard": Category("04225987", range(44, 47), 1200),
    "table": Category("04379243", range(47, 50), 200),
}
# The published recipe trains on the validation shapes too.
FOLDERS = {"train": "train", "val": "train", "test": "test"}


def jobs(raw: Path, output: Path) -> Iterator[Job]:
    names = {category.synset: name for name, category in CATEGORIES.items()}
    for split, folder in FOLDERS.items():
        listing = find_list(f"shuffled_{split}_file_list.json", raw / "train_test_split")
        for entry in _entries(listing):
            synset, _, shape = checked_name(entry, listing).partition("/")
            if synset not in names:
                raise ValueError(f"{listing} lists {entry!r}, which is of no known category.")
            yield Job(
                partial(convert, labels=CATEGORIES[names[synset]].labels),
                raw / synset / f"{shape}.txt",
                output / names[synset] / folder / f"{shape}.ply",
            )


def _entries(listing: Path) -> list[str]:
    try:
        return [entry.removeprefix("shape_data/") for entry in json.loads(listing.read_bytes())]
    except (ValueError, TypeError, AttributeError) as error:
        raise ValueError(f"{listing} is not a JSON list of names. Unpack it again.") from error


def convert(source: Path, destination: Path, labels: range) -> None:
    """Numbers the category's parts from 0."""
    columns = ["x", "y", "z", "nx", "ny", "nz", "label"]
    cloud = read_points(source, labels="label", columns=columns)
    assert cloud.labels is not None
    if foreign := sorted(set(cloud.labels.unique().tolist()) - set(labels)):
        raise ValueError(f"{source}: its category has the parts {list(labels)}, not {foreign}.")
    cloud.points, cloud.labels = cloud.points.float(), cloud.labels - labels.start
    write_points(destination, cloud)
