"""Working through many files, each of which may fail on its own.

Three threads share the work: one reads the next file, the caller's runs the network, and one writes
what the network has finished. Progress is a bar on a screen, and in a log file or a shared screen
a line now and then.
"""

import queue
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tqdm.auto import tqdm

from ocnn._support import is_screen, printable
from ocnn.train._data import UnsuitableError
from ocnn.train._prediction.team import Team, size_of
from ocnn.train._reports import Pairs

_SECONDS_BETWEEN_LINES = 10

_END = object()


@dataclass
class Outcome:
    """It holds plain values only, so that it can be stored as JSON and sent to other processes."""

    pairs: Pairs = field(default_factory=list)
    """How the predictions compare with the file's labels; empty if it has none of a class."""
    choice: tuple[int, float] | None = None
    """A classifier's class index for the file, and its probability."""
    probabilities: list[float] = field(default_factory=list)
    """A classifier's probability of each class, if the job asks for them."""
    unlisted: list[tuple[int, int]] = field(default_factory=list)
    """Each label in the file that the model neither has nor ignores, and its number of points."""
    has_picture: bool = False
    kept: list[tuple[int, int]] = field(default_factory=list)
    """Each label that rows of the copy have kept in place of the network's, and their number."""
    unlabelled: int = 0
    """The rows that got no label from the network, and had none to keep."""
    error: str | None = None
    is_refused: bool = False
    """Whether the error is about the model or the output, and not about reading the file."""


def reason(source: Path, error: Exception) -> str:
    if isinstance(error, torch.OutOfMemoryError):
        return f"{source}: out of GPU memory. Lower --max-points, or use --device cpu."
    if str(source) in str(error):
        return str(error)
    if isinstance(error, ValueError | OSError | ModuleNotFoundError):
        return f"{source}: {error}"
    return f"{source}: {type(error).__name__}: {error}"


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


class Work(NamedTuple):
    """What is left to do for a file that has been read."""

    steps: Iterator[Any]
    """Runs the network as it is advanced."""
    finish: Callable[[Iterator[Any]], Outcome]
    """Gets what the steps yield as they do, and any error that they raise."""


def work_through(
    sources: Sequence[Path],
    read: Callable[[Path], Work],
    progress: Progress,
    warm_up: Callable[[Path], None],
) -> Iterator[tuple[Path, Outcome]]:
    """Yields the outcome of each of `sources`. After Ctrl-C too, a file is written whole or not.

    `warm_up` runs while the first is being read, and is given its path.
    """

    def attempt(source: Path) -> Work | Outcome:
        try:
            return read(source)
        except Exception as error:
            return _failure(source, error)

    def finish(source: Path, work: Work | Outcome, steps: queue.SimpleQueue[Any]) -> Outcome:
        try:
            return work if isinstance(work, Outcome) else work.finish(_received(steps))
        except Exception as error:
            return _failure(source, error)
        finally:
            progress.finish(source)

    pending: list[tuple[Path, Future[Outcome]]] = []
    with (
        ThreadPoolExecutor(1, "ocnn") as writer,
        ThreadPoolExecutor(1, "ocnn") as reader,
        progress,
    ):
        try:
            ahead = [reader.submit(attempt, source) for source in sources[:1]]
            for source in sources[:1]:
                warm_up(source)
            for number, source in enumerate(sources, start=1):
                work = ahead.pop().result()
                ahead += [reader.submit(attempt, s) for s in sources[number : number + 1]]
                steps, last = queue.SimpleQueue[Any](), _END
                try:
                    pending.append((source, writer.submit(finish, source, work, steps)))
                    for step in work.steps if isinstance(work, Work) else ():
                        steps.put(step)
                        if pending[-1][1].done():
                            break  # Writing has failed.
                except Exception as error:
                    last = error
                except BaseException:
                    last = InterruptedError("the job was stopped")
                    raise
                finally:
                    steps.put(last)
                del work, last
                # One file may still be written while the network starts on the next.
                while len(pending) > (1 if ahead else 0):
                    yield pending[0][0], pending[0][1].result()
                    del pending[0]
        except KeyboardInterrupt:
            progress.stop()
            yield from ((s, f.result()) for s, f in pending if not f.result().error)
            raise


def merged(outcomes: dict[Path, Outcome], team: Team) -> dict[Path, Outcome]:
    """The outcomes of all processes, once all are done."""
    return {source: found for share in team.gather(outcomes) for source, found in share.items()}


def _received(steps: queue.SimpleQueue[Any]) -> Iterator[Any]:
    while (step := steps.get()) is not _END:
        if isinstance(step, Exception):
            raise step
        yield step


def _failure(source: Path, error: Exception) -> Outcome:
    is_refused = isinstance(error, UnsuitableError | FileExistsError)
    return Outcome(error=reason(source, error), is_refused=is_refused)
