"""The files that a job is given, and where their results may go."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from ocnn._conventions import WRITABLE_SUFFIXES, labelled_path, without_copc
from ocnn.io import SUFFIXES
from ocnn.train._data import e57_among_others, point_files
from ocnn.train._prediction.batch import reason

Places = Iterable[str | os.PathLike[str]] | str | os.PathLike[str]


def as_paths(places: Places) -> list[Path]:
    return [Path(p) for p in ([places] if isinstance(places, str | os.PathLike) else places)]


class Sources(NamedTuple):
    """What the files and folders of a job stand for."""

    names: dict[Path, Path]
    """Each input, with its name within the folder that was given."""
    failed: dict[Path, str]
    """Why some folders gave none."""
    optional: set[Path]
    """The inputs that were not named, and lie as E57 among files of other formats."""


def find_sources(places: list[Path], output: Path | None) -> Sources:
    names, failed, optional = {}, {}, set()
    for place in places:
        if not place.is_dir():
            names[place] = Path(place.name)
            continue
        # What lies in the output folder is the result of an earlier call.
        try:
            sources = point_files(place, skip=output)
        except OSError as error:
            failed[place] = reason(place, error)
            continue
        if not sources:
            failed[place] = f"{place} holds no point files."
        optional |= e57_among_others(sources)
        for source in sources:
            # A folder of arrays that is itself named keeps its name, as a file does.
            is_itself = source == place
            names[source] = Path(place.resolve().name) if is_itself else source.relative_to(place)
    optional -= set(places)
    # Of two inputs whose copies would have one name, the first gets it.
    return Sources(dict(sorted(names.items(), key=lambda x: x[0] in optional)), failed, optional)


def writable_suffix(name: str) -> str:
    """The suffix of the format that a user calls `name`, such as "laz" or ".PLY"."""
    choices = [suffix[1:] for suffix in WRITABLE_SUFFIXES]
    if (plain := name.lower().removeprefix(".")) not in choices:
        raise ValueError(f"format cannot be {name!r}. Choose from: {', '.join(choices)}.")
    return f".{plain}"


def copy_name(name: Path, suffix: str | None) -> Path:
    """The name of an input's copy, which is in another format if a `suffix` is given."""
    if suffix is None or suffix == name.suffix.lower():
        return name
    if name.suffix.lower() in SUFFIXES:
        return without_copc(name).with_suffix(suffix)
    return name.with_name(name.name + suffix)


def refused_copies(destinations: dict[Path, Path]) -> dict[Path, str]:
    """The inputs whose copy could replace an input or the copy of another, with the reason."""
    # Whole folders are protected, because some formats keep their labels in a second file.
    folders = {_real(f) for s in destinations for f in (s, s.parent, _real(s).parent)}
    owners: dict[Path, Path] = {}
    refused = {}
    for source, destination in destinations.items():
        if _real(destination.parent) in folders:
            refused[source] = (
                f"{source}: {destination.parent} holds input files, which are never overwritten. "
                "Choose another output folder."
            )
        elif (owner := owners.setdefault(labelled_path(destination), source)) != source:
            remedy = (
                "Name a folder that holds both" if owner.parent != source.parent else "Rename it"
            )
            refused[source] = (
                f"{source}: its copy would replace that of {owner}. {remedy}, or give it another "
                "output folder."
            )
    return refused


def _real(path: Path) -> Path:
    # Unlike Path.resolve, this leaves a link to itself to fail when it is read.
    return Path(os.path.realpath(path))
