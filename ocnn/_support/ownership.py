"""Telling a command's own results from other files, which it must not replace.

Beside each result lies `.ocnn/<digest of its name>.json`. That has a "version", and under "written"
the SHA-256 of the content and the `Source` that it was made from. It names no path, so a folder
can be moved or shared.
"""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path

from ocnn._support.files import approved_by, replacing

_VERSION = 1

Source = tuple[str, str]
"""Digests of an input's place and of its content. If either stays, it is the same input."""


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def source_of(path: Path, content: str) -> Source:
    return hashlib.sha256(os.fsencode(os.path.realpath(path))).hexdigest(), content


def is_replaceable(path: Path) -> bool:
    """Whether nothing is at `path`, or an empty file, or a result as it was written."""
    return _is_free(path) or _own_entry(path) is not None


def check_replaceable(path: Path, source: Source | None = None) -> None:
    """Refuses a `path` that is not replaceable, or that is the result of another `source`."""
    _check_entry(path, _own_entry(path), source)


def _check_entry(path: Path, entry: dict | None, source: Source | None) -> None:
    if _is_free(path):
        return
    if entry is None and _record_path(path).exists():
        what = "was changed after ocnn wrote it"
    elif entry is None:
        what = "exists, and is not known as a result of ocnn"
    elif source and entry["source"] and not set(source) & set(entry["source"]):
        what = "is the result of another input"
    else:
        return
    raise FileExistsError(
        f"{path} {what}, so it is left as it is. Move it, write somewhere else, or give "
        "--overwrite."
    )


@contextlib.contextmanager
def sparing_others(overwrite: bool = False, source: Source | None = None) -> Iterator[None]:
    """Within the block, `replacing` records what it writes, and checks what it replaces."""

    def approve(path: Path, draft: Path) -> None:
        old = _own_entry(path)
        if not overwrite:
            _check_entry(path, old, source)
        # The record comes first and holds both contents, so it is true wherever a kill falls.
        entries = [old, {"sha256": digest_of(draft), "source": source}]
        record = {"version": _VERSION, "written": [entry for entry in entries if entry]}
        with approved_by(None), replacing(_record_path(path)) as stream:
            stream.write(json.dumps(record).encode())

    with approved_by(approve):
        yield


def _is_free(path: Path) -> bool:
    return not path.is_symlink() and (
        not path.exists() or (path.is_file() and not path.stat().st_size)
    )


def _own_entry(path: Path) -> dict | None:
    # A record that cannot be read vouches for nothing.
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        record = json.loads(_record_path(path).read_bytes())
        if record["version"] == _VERSION and path.is_file():
            return {entry["sha256"]: entry for entry in record["written"]}[digest_of(path)]
    return None


def _record_path(path: Path) -> Path:
    return path.parent / ".ocnn" / f"{hashlib.sha256(os.fsencode(path.name)).hexdigest()[:32]}.json"
