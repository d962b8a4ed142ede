"""Waveforms in a file of their own, which programs find by the name of the point file."""

import contextlib
import filecmp
import shutil
from pathlib import Path

from ocnn._support import replacing
from ocnn.io._core import is_same_file

# LAStools compresses a .wdp file to .wdz.
_SUFFIXES = (".wdp", ".WDP", ".wdz", ".WDZ")
_POINT_SUFFIXES = (".las", ".LAS", ".laz", ".LAZ")


def external_waveforms(path: Path) -> list[Path]:
    """The files of waveforms that belong to the point file `path`."""
    found: dict[str, Path] = {}
    for suffix in _SUFFIXES:
        if path.with_suffix(suffix).is_file():  # Some file systems show it under both spellings.
            found.setdefault(suffix.lower(), path.with_suffix(suffix))
    return list(found.values())


def copy_waveforms(files: list[Path], destination: Path) -> None:
    """Copies `files` to the name of `destination`, which must not have been replaced yet."""
    namesakes = [file for s in _POINT_SUFFIXES if (file := destination.with_suffix(s)).exists()]
    is_only_owner = namesakes and all(is_same_file(file, destination) for file in namesakes)
    with contextlib.ExitStack() as drafts:
        for file in files:
            target = destination.with_suffix(file.suffix)
            if target.exists():
                if is_same_file(file, target) or filecmp.cmp(file, target, shallow=False):
                    continue
                if not is_only_owner:
                    raise ValueError(
                        f"the copy of its waveforms would replace {target}, which holds others. "
                        "Move that file, or give the copy another name."
                    )
            with file.open("rb") as stream:
                shutil.copyfileobj(stream, drafts.enter_context(replacing(target)))
