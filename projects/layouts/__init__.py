"""The layouts in which data sets are published. Each module lists the files to convert."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple


class Job(NamedTuple):
    """`convert(source, destination)` writes one file, completely or not at all."""

    convert: Callable[[Path, Path], None]
    source: Path
    destination: Path


def find_list(name: str, *folders: Path) -> Path:
    for folder in folders:
        if (folder / name).is_file():
            return folder / name
    raise FileNotFoundError(
        f"The list {name} is not in {' or '.join(map(str, folders))}. "
        "It comes with the data set: put it there."
    )


def listed_names(path: Path) -> list[str]:
    """The first word of each line, which may be followed by a label."""
    try:
        lines = path.read_text("utf-8-sig").splitlines()
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error.reason}). Save it as such.") from error
    return [checked_name(line.split()[0], path) for line in lines if line.strip()]


def checked_name(name: str, list_path: Path) -> str:
    """Names become paths under the output folder, and must stay there."""
    name = name.replace("\\", "/")
    if Path(name).anchor or ".." in Path(name).parts:
        raise ValueError(f"{list_path} lists {name!r}. Make it a path within the data set.")
    return name
