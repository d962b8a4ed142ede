"""Rows that are kept under keys, in memory while there is room and then in a scratch file."""

import array
import errno
import os
import sys
import tempfile
import threading
from collections.abc import Hashable, Iterable, Iterator, Sequence
from multiprocessing import reduction
from pathlib import Path
from typing import IO, Any

import numpy as np

from ocnn._support import NO_ROOM

_SMALL = 2 * 2**20
# The system takes about a second to free 4 GB, which must not hold up the network.
_SLOW_TO_FREE = 2**28

_Segment = np.ndarray | tuple[int, np.dtype]
"""Rows in memory, or where they start in the scratch file and their type."""


class Buckets:
    """Under each key, rows of one type in the order in which they came. Threads may share it.

    The scratch file has no name, so it goes when this object or its process does, however that
    ends. It is not mapped, since mapped pages would count as the process's memory.
    """

    def __init__(self, room: int = _SMALL) -> None:
        self.nbytes = 0
        self._room, self._end, self._lock = room, 0, threading.Lock()
        self._file: IO[bytes] | None = None
        self._segments: list[_Segment] = []
        self._runs: dict[Hashable, array.array[int]] = {}
        """For each run of rows: its segment, where it starts in that, and its length."""

    def __len__(self) -> int:
        return len(self._runs)

    def __del__(self) -> None:
        if self._file and self._end > _SLOW_TO_FREE and not sys.is_finalizing():
            threading.Thread(target=self._file.close).start()
        elif self._file:
            self._file.close()

    def store(self, rows: np.ndarray) -> _Segment:
        """The slow half of `add`, which may run in any order."""
        rows = np.ascontiguousarray(rows)
        try:
            with self._lock:
                self.nbytes += rows.nbytes
                if rows.nbytes <= self._room:
                    self._room -= rows.nbytes
                    return rows
                self._file = self._file or tempfile.TemporaryFile(buffering=0, dir=_folder())  # noqa: SIM115
                start, self._end = self._end, self._end + rows.nbytes
            self._transfer(rows, start, is_writing=True)
        except OSError as error:
            cause = "is full" if error.errno in NO_ROOM else "cannot be written"
            raise OSError(
                f"The scratch folder {_folder()} {cause} ({error.strerror}) after "
                f"{self._end / 2**20:,.0f} MB. A point takes about 100 bytes there. Free some "
                "space, or set TMPDIR to a folder on a larger disk."
            ) from error
        return start, rows.dtype

    def assign(self, segment: _Segment, keys: Iterable[Hashable], counts: Sequence[int]) -> None:
        """Gives the first `counts[0]` rows of a segment to the first key, and so on."""
        with self._lock:
            self._segments.append(segment)
            start = 0
            for key, count in zip(keys, counts, strict=True):
                if count:
                    runs = self._runs.setdefault(key, array.array("q"))
                    runs.extend((len(self._segments) - 1, start, count))
                start += count

    def add(self, key: Hashable, rows: np.ndarray) -> None:
        self.assign(self.store(rows), [key], [len(rows)])

    def count(self, key: Hashable) -> int:
        return sum(self._runs.get(key, ())[2::3])

    def pieces(self, key: Hashable, most: float = np.inf) -> Iterator[np.ndarray]:
        """Copies of the rows. A piece ends with the run that brings it to `most` rows."""
        runs, held = [], 0
        for run in np.reshape(self._runs.get(key, array.array("q"))[:], (-1, 3)).tolist():
            runs.append(run)
            if (held := held + run[2]) >= most:
                yield self._read(runs, held)
                runs, held = [], 0
        if runs:
            yield self._read(runs, held)

    def read(self, key: Hashable, dtype: Any = None) -> np.ndarray:
        """A copy of the rows. An empty bucket has none of the type `dtype`."""
        return next(self.pieces(key), np.empty(0, dtype))

    def _read(self, runs: list[list[int]], total: int) -> np.ndarray:
        first = self._segments[runs[0][0]]
        rows, at = np.empty(total, first[1] if isinstance(first, tuple) else first.dtype), 0
        for number, start, count in runs:
            segment, part = self._segments[number], rows[at : at + count]
            if isinstance(segment, tuple):
                self._transfer(part, segment[0] + start * rows.itemsize, is_writing=False)
            else:
                part.view(np.uint8)[:] = segment[start : start + count].view(np.uint8)
            at += count
        return rows

    def _transfer(self, rows: np.ndarray, offset: int, is_writing: bool) -> None:
        file: Any = self._file
        rest = rows.view(np.uint8).data
        while rest:
            # Loader processes share the file's position, so they must not use it.
            if hasattr(os, "preadv"):
                count = (os.pwritev if is_writing else os.preadv)(file.fileno(), [rest], offset)
            else:
                with self._lock:
                    file.seek(offset)
                    count = (file.write if is_writing else file.readinto)(rest)
            if not count:
                raise OSError(errno.EIO, "the scratch file ends too soon")
            rest, offset = rest[count:], offset + count

    def __getstate__(self) -> dict[str, Any]:
        """A loader process that is spawned, and not forked, is handed the open file."""
        return vars(self) | {
            "_lock": None,
            "_file": self._file and reduction.DupFd(self._file.fileno()),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        file = state["_file"] and os.fdopen(state["_file"].detach(), "rb", 0)
        vars(self).update(state, _lock=threading.Lock(), _file=file)


def concatenated(parts: Sequence[np.ndarray]) -> np.ndarray:
    """As `np.concatenate`, which copies records one field at a time."""
    if len(parts) == 1:
        return parts[0]
    return np.concatenate([part.view(np.uint8) for part in parts]).view(parts[0].dtype)


def _folder() -> Path:
    """That of TMPDIR, or else /var/tmp, since /tmp is often in memory."""
    is_usual = "TMPDIR" not in os.environ and os.access("/var/tmp", os.W_OK)
    return Path("/var/tmp" if is_usual else os.environ.get("TMPDIR") or tempfile.gettempdir())
