"""Working through many files, each of which may fail on its own.

Three threads share the work: one reads the next file, the caller's runs the network, and one writes
what the network has finished.
"""

import queue
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from ocnn.train._data import UnsuitableError
from ocnn.train._prediction.outcome import Outcome, reason
from ocnn.train._prediction.progress import Progress
from ocnn.train._prediction.team import Team

_END = object()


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
