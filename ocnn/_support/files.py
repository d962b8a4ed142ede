"""Writing a file so that no reader, and no crash, finds half of it, and no other file is lost."""

import contextlib
import errno
import hashlib
import io
import json
import os
import secrets
import shutil
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any, BinaryIO

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_DESCRIPTORS = Path("/proc/self/fd")

Approval = Callable[[Path, Path], None]
_approval: ContextVar[Approval | None] = ContextVar("approval", default=None)


@contextlib.contextmanager
def _approved_by(approve: Approval | None) -> Iterator[None]:
    """Within the block, `approve(path, draft)` may raise just before a draft takes its place.

    This reaches every file that a writer makes, such as the labels beside a copy.
    """
    token = _approval.set(approve)
    try:
        yield
    finally:
        _approval.reset(token)


@contextlib.contextmanager
def replacing(path: Path, *, locked: bool = False) -> Iterator[BinaryIO]:
    """Yields a stream whose content appears at `path` complete, or not at all.

    Missing folders are made, and a file that is replaced keeps its permissions. Write through the
    stream, and not to its descriptor as NumPy's `tofile` does, or a failure loses its cause.

    Args:
        path: The file to create or replace.
        locked: The caller keeps other writers out. The draft then has a fixed name, so that what
            a killed writer leaves behind is removed by the next one.

    Raises:
        OSError: The file could not be written. The message names `path` and the cause, whatever
            the library that wrote to the stream made of the failure.
    """
    # The draft lies beside `path`, since a rename is atomic only within one file system. It is not
    # from tempfile, whose files are private to the user whatever the umask says.
    draft = path.with_name(f"{path.name}.partial" if locked else f".{secrets.token_hex(8)}.partial")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.unlink(missing_ok=True)
        nameless = _open_nameless(path.parent)
        file = _Draft(draft, "x+") if nameless is None else _Draft(nameless, "r+")
    content = draft if nameless is None else _DESCRIPTORS / str(nameless)
    stream = io.BufferedRandom(file)
    try:
        with contextlib.suppress(OSError):  # It may be new, or its file system have no permissions.
            shutil.copymode(path, content)
        try:
            yield stream
        except Exception:
            if file.failure is None:
                raise
        with writing(path):
            if file.failure is not None:
                raise file.failure
            stream.flush()
            os.fsync(stream.fileno())
        if approve := _approval.get():
            approve(path, content)
        with writing(path):
            if nameless is not None:
                # Only with a descriptor of a folder does Python ask for the link to be followed.
                os.link(content, draft.absolute(), src_dir_fd=nameless)
            stream.close()
            draft.replace(path)
    finally:
        with contextlib.suppress(OSError):  # Closing tries to write the rest of the buffer.
            stream.close()
        draft.unlink(missing_ok=True)


def _open_nameless(folder: Path) -> int | None:
    """A new file that a kill would not leave behind, where the file system has such files."""
    if sys.platform == "linux" and _DESCRIPTORS.is_dir():
        with contextlib.suppress(OSError):
            return os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o666)
    return None


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Rewords an `OSError` so that it names `path`, the cause and a remedy. Its type is kept."""
    try:
        yield
    except OSError as error:
        cause = error.strerror or str(error)
        if isinstance(error, FileExistsError | NotADirectoryError):
            cause = "A file is in the place of one of its folders"
        remedy = "Free some space, or write" if error.errno in NO_ROOM else "Write"
        named = type(error)(f"{path} cannot be written: {cause}. {remedy} somewhere else.")
        named.errno = error.errno
        raise named from error


class _Draft(io.FileIO):
    """Remembers a failed write, which torch.save and lazrs turn into errors of their own."""

    failure: OSError | None = None

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            self.failure = error
            raise


# Telling a command's own results from other files, which it must not replace.
#
# Beside each result lies `.ocnn/<digest of its name>.json`. That has a "version", and under
# "written" the SHA-256 of the content and the `Source` that it was made from. It names no path, so
# a folder can be moved or shared.

_RECORD_VERSION = 1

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
        record = {"version": _RECORD_VERSION, "written": [entry for entry in entries if entry]}
        with _approved_by(None), replacing(_record_path(path)) as stream:
            stream.write(json.dumps(record).encode())

    with _approved_by(approve):
        yield


def _is_free(path: Path) -> bool:
    return not path.is_symlink() and (
        not path.exists() or (path.is_file() and not path.stat().st_size)
    )


def _own_entry(path: Path) -> dict | None:
    # A record that cannot be read vouches for nothing.
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        record = json.loads(_record_path(path).read_bytes())
        if record["version"] == _RECORD_VERSION and path.is_file():
            return {entry["sha256"]: entry for entry in record["written"]}[digest_of(path)]
    return None


def _record_path(path: Path) -> Path:
    return path.parent / ".ocnn" / f"{hashlib.sha256(os.fsencode(path.name)).hexdigest()[:32]}.json"
