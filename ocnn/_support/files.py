"""Writing a file so that no reader, and no crash, finds half of it."""

import contextlib
import errno
import io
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
def approved_by(approve: Approval | None) -> Iterator[None]:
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

    Missing folders are made, and a file that is replaced keeps its permissions.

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
        except Exception as error:
            if isinstance(error, OSError) and error.errno is None:
                # NumPy's `tofile` writes past the stream and reports only a count of bytes. One
                # more byte brings out the cause, if the draft is at fault.
                with contextlib.suppress(OSError, ValueError):
                    file.seek(0, os.SEEK_END)
                    file.write(b"\0")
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
