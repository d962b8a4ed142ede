"""How far a job is: a bar on a screen, and in a log file or a shared screen a line now and then."""

import sys
import time
from collections.abc import Sequence
from pathlib import Path

from tqdm.auto import tqdm

from ocnn._support import is_screen, printable
from ocnn.train._prediction.team import Team, size_of

_SECONDS_BETWEEN_LINES = 10


class Progress:
    """Counts the labelled points of this process's `sources`. Any thread may report to it."""

    def __init__(self, sources: Sequence[Path], team: Team) -> None:
        self._bytes = {source: size_of(source) for source in sources}
        self._all_bytes = sum(self._bytes.values())
        self._speaker = f"Process {team.rank}: " if team.size > 1 else ""
        self._has_bar = team.size == 1 and is_screen(sys.stderr)
        self._known_points = self._known_bytes = self._done = self._files_done = self._read = 0
        self._left: dict[Path, int] = {}
        self._spoke_at, self._is_stopped = time.monotonic(), False

    def __enter__(self) -> None:
        self._bar = tqdm(unit=" points", unit_scale=True, disable=not self._has_bar)

    def __exit__(self, *error: object) -> None:
        self.stop()
        self._bar.close()

    def stop(self) -> None:
        """Makes `read` raise, so that Ctrl-C does not wait for the rest of a large file."""
        self._is_stopped = True

    def expect(self, source: Path, points: int) -> None:
        """The files that were not opened yet are taken to hold as many points for their size."""
        if source in self._bytes and source not in self._left:
            self._left[source] = points
            self._known_points += points
            self._known_bytes += self._bytes[source]
            self._bar.total = self._known_points * self._all_bytes // max(self._known_bytes, 1)

    def read(self, source: Path, points: int) -> None:
        if self._is_stopped:
            raise InterruptedError("the job was stopped")
        self._read += points
        self._show(source, 0)

    def label(self, source: Path, points: int) -> None:
        self._left[source] = self._left.get(source, 0) - points
        self._show(source, points)

    def finish(self, source: Path) -> None:
        """Rows that the network did not see, and those of a file that failed, are done too."""
        self._files_done += 1
        self.label(source, max(self._left.get(source, 0), 0))

    def _show(self, source: Path, points: int) -> None:
        self._done += points
        files = f"{self._files_done:,} of {len(self._bytes):,} files"
        self._bar.set_postfix_str(f"{tqdm.format_sizeof(self._read)} read, {files}", refresh=False)
        self._bar.update(points)
        if not self._has_bar and time.monotonic() - self._spoke_at > _SECONDS_BETWEEN_LINES:
            self._spoke_at = time.monotonic()
            counts = f"{self._done:,} points labelled of {self._read:,} read"
            line = f"{self._speaker}{files}, {counts}, up to {printable(source)}"
            print(line, file=sys.stderr, flush=True)
