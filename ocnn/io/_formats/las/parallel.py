"""Runs `laz_filter.py` in place of lazrs's own decoder and encoder, for files that are large."""

import contextlib
import inspect
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO

from ocnn._support import require, writing
from ocnn.io._formats.las import laz_filter
from ocnn.io._formats.las.structure import undecodable

FEWEST_POINTS = 200_000
"""Below this, starting a process takes about as long as it saves."""
_PIPE_BYTES = 1 << 20


def pays_for(count: int) -> bool:
    """If Python is built into another program, such as a GIS, it cannot be started alone."""
    return count >= FEWEST_POINTS and Path(sys.executable or "").name.lower().startswith("python")


class Filter:
    """The running program, with the methods of the objects of lazrs that it stands for."""

    def __init__(self, process: subprocess.Popen[bytes], path: Path, sender: Executor) -> None:
        self._process, self._path, self._sender = process, path, sender
        self._sending: Future[int] | None = None

    def decompress_many(self, rows: Any) -> None:
        pipe: Any = self._process.stdout
        if pipe.readinto(rows) != len(rows):
            failure = self._failure()
            raise undecodable(failure["cause"], *failure["span"])

    def compress_many(self, rows: Any) -> None:
        """Returns while `rows` are being sent, so they must not be changed afterwards."""
        assert self._process.stdin is not None
        if self._sending and self._sending.exception():
            self.done()
        self._sending = self._sender.submit(self._process.stdin.write, rows)

    def done(self) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            if self._sending:
                self._sending.result()
            self._process.stdin.close()
        if self._process.wait():
            if (failure := self._failure())["span"]:
                raise undecodable(failure["cause"], *failure["span"])
            with writing(self._path):
                code = failure["errno"]
                raise OSError(code, os.strerror(code)) if code else OSError(failure["cause"])

    def _failure(self) -> dict[str, Any]:
        assert self._process.stderr is not None
        said = self._process.stderr.read().decode(errors="replace").strip().rpartition("\n")[2]
        if not said.startswith("{"):
            raise ChildProcessError(
                f"The LAZ codec ended with the status {self._process.wait()} on {self._path}. It "
                f"may have run out of memory, or the file may be damaged. {said}"
            )
        return json.loads(said)


@contextlib.contextmanager
def running(
    action: str, file: BinaryIO, name: Path, record: bytes, **arguments: Any
) -> Iterator[Filter]:
    """Starts an action of the program at the present place in `file`, which has that `name`."""
    folder = Path(inspect.getfile(require("lazrs", "io"))).parents[1]
    ends = (file, subprocess.PIPE) if action == "decode" else (subprocess.PIPE, file)
    words = [laz_filter.__file__, str(folder), action, record.hex(), json.dumps(arguments)]
    process = subprocess.Popen(
        [sys.executable, "-S", "-P", *words],
        stdin=ends[0],
        stdout=ends[1],
        stderr=subprocess.PIPE,
    )
    sender = ThreadPoolExecutor(1, "ocnn")
    try:
        _widen(process.stdin or process.stdout)
        yield Filter(process, name, sender)
    finally:
        process.kill()
        sender.shutdown()
        # Closing tries to send what is left in the buffer.
        with contextlib.suppress(BrokenPipeError), process:
            pass
        process.wait()


def _widen(pipe: Any) -> None:
    """Only Linux has the setting, and it may refuse. A narrow pipe is merely slower."""
    with contextlib.suppress(ImportError, AttributeError, OSError):
        import fcntl

        fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
