"""Working through many files, each of which may fail on its own."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from tqdm.auto import tqdm

from ocnn._support import is_screen, printable
from ocnn.train._data import UnsuitableError
from ocnn.train._prediction.outcome import Outcome, reason
from ocnn.train._prediction.team import Team

_SECONDS_BETWEEN_LINES = 10


def work_through(
    sources: Sequence[Path], job: Callable[[Path], Outcome], team: Team
) -> Iterator[tuple[Path, Outcome]]:
    """Runs `job` on this process's share of `sources`.

    A screen shows a bar. A log file, or a screen that processes share, gets a line now and then.
    """
    own, has_bar = team.share(sources), shows_bars(team)
    speaker = f"Process {team.rank}: " if team.size > 1 else ""
    spoke_at = time.monotonic()
    for done, source in enumerate(tqdm(own, unit=" files", disable=not has_bar), start=1):
        try:
            outcome = job(source)
        except Exception as error:
            is_refused = isinstance(error, UnsuitableError | FileExistsError)
            outcome = Outcome(error=reason(source, error), is_refused=is_refused)
        yield source, outcome
        if not has_bar and time.monotonic() - spoke_at > _SECONDS_BETWEEN_LINES:
            spoke_at = time.monotonic()
            line = f"{speaker}{done:,} of {len(own):,} files, up to {printable(source)}"
            print(line, file=sys.stderr, flush=True)


def merged(outcomes: dict[Path, Outcome], team: Team) -> dict[Path, Outcome]:
    """The outcomes of all processes, once all are done."""
    return {source: found for share in team.gather(outcomes) for source, found in share.items()}


def shows_bars(team: Team) -> bool:
    return team.size == 1 and is_screen(sys.stderr)
