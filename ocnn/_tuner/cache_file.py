"""The JSON file of tuning results, which many processes may read and write at once.

    {"format": 1, "devices": {device name: {key: entry}}}

Writers take a lock, merge with what is there and replace the file in one step, so readers need
no lock and a killed writer leaves the old file whole. Whatever else the file holds is kept.
A file that ocnn did not write is never changed or moved.
"""

import json
import os
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import filelock

from ocnn._support import replacing

FORMAT = 1
LOCK_WAIT_SECONDS = 10.0
# How `update` begins a file, which tells a damaged one of ours from somebody else's.
_OPENING = b'{\n "devices": {'

Devices = dict[str, dict[str, Any]]


class DamagedError(ValueError):
    """The content is not a tuning cache."""


class NewerFormatError(ValueError):
    """The content is from a later release, and must be left as it is."""


def parse(content: Any) -> dict[str, Any]:
    """Validates decoded JSON. A file of ocnn 2.x has no "format", and reads as an empty one."""
    if not isinstance(content, dict):
        raise DamagedError("it is not a JSON object")
    document = {"format": FORMAT, "devices": {}} | content
    version, devices = document["format"], document["devices"]
    if isinstance(version, int) and version > FORMAT:
        raise NewerFormatError(
            f"its format is {version} and this ocnn reads {FORMAT}; upgrade ocnn"
        )
    if version != FORMAT or not isinstance(devices, dict):
        raise DamagedError(f"it is not in format {FORMAT}")
    if not all(isinstance(entries, dict) for entries in devices.values()):
        raise DamagedError("each device must map keys to entries")
    return document


def read_cache_file(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise DamagedError(f"it is not valid JSON ({error})") from error
    return parse(content)


def update(path: Path, merge: Callable[[Devices], None]) -> None:
    """Calls `merge` on the file's devices and saves the result. A damaged file is renamed first."""
    # Resolve symbolic links, so that they are not overwritten and all paths to the file share one
    # lock. With `realpath`, unlike `Path.resolve`, a loop of links fails later as an OSError.
    path = Path(os.path.realpath(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.exists() and not path.is_file():
        raise OSError(f"{path} is not a regular file")
    if not _is_ours(path):
        raise OSError("ocnn did not write this file, and leaves it as it is")
    try:
        held = filelock.FileLock(f"{path}.lock", timeout=LOCK_WAIT_SECONDS).acquire()
    except NotImplementedError as error:  # Some network file systems have no locks.
        raise OSError(f"its file system cannot lock files ({error})") from error
    with held:
        try:
            document = read_cache_file(path)
        except FileNotFoundError:
            document = parse({})
        except DamagedError as error:
            aside = path.rename(f"{path}.damaged-{time.time_ns()}")
            warnings.warn(f"Moved the tuning cache to {aside}, as {error}.", stacklevel=2)
            document = parse({})
        merge(document["devices"])
        with replacing(path, locked=True) as stream:
            stream.write(f"{_to_json(document)}\n".encode())


def check_savable(path: Path) -> None:
    """Raises what a save would raise. A missing file is created."""
    update(path, lambda devices: None)


def _is_ours(path: Path) -> bool:
    """Whether the file is missing, empty, of tuning results, or what a crash left of those."""
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        return True
    try:
        document = json.loads(content)
    except (ValueError, RecursionError):
        # After a power cut, a file system may have zeros where the data was to go.
        return _OPENING.startswith(content.rstrip(b"\0")[: len(_OPENING)])
    if not isinstance(document, dict):
        return False
    return not document or (type(document.get("format")) is int and "devices" in document)


def _to_json(value: Any, depth: int = 0) -> str:
    """JSON with each entry on a line of its own, which reads and diffs well."""
    if depth == 3 or not isinstance(value, dict) or not value:
        return json.dumps(value)
    indent = " " * depth
    lines = [f"{indent} {json.dumps(k)}: {_to_json(value[k], depth + 1)}" for k in sorted(value)]
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
