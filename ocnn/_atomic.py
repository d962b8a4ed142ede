"""Writing a file so that no reader, and no crash, finds half of it."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def replacing(path: Path, *, locked: bool = False) -> Iterator[BinaryIO]:
    """Yields a stream whose content appears at `path` complete, or not at all.

    Missing folders are made, and a file that is replaced keeps its permissions.

    Args:
        locked: The caller keeps other writers out. The draft then has a fixed name, so that what
            a killed writer leaves behind is removed by the next one.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    # Beside `path`, since a rename is atomic only within one file system. Not from tempfile, whose
    # files are private to the user whatever the umask says.
    draft = path.with_name(f"{path.name}.partial" if locked else f".{secrets.token_hex(8)}.partial")
    draft.unlink(missing_ok=True)
    try:
        with draft.open("x+b") as stream:
            if path.is_file():
                with contextlib.suppress(OSError):  # Some file systems have no permissions.
                    shutil.copymode(path, draft)
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
