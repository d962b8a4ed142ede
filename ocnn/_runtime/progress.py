"""Says on stderr what a long wait is for."""

import collections
import contextlib
import contextvars
import sys
from collections.abc import Iterator
from time import monotonic

from ocnn._runtime.settings import flag

_SECONDS_PER_LINE = 3.0
# Waits with a shorter pause between them are felt as one, and so are counted together.
_PAUSE_SECONDS = 5.0

_is_quiet = contextvars.ContextVar("quiet", default=False)


class _Spell:
    """Waits that follow each other closely."""

    def __init__(self) -> None:
        self.done: collections.Counter[str] = collections.Counter()
        self.silent_seconds, self.last_update = 0.0, monotonic()


_spell = _Spell()


class Wait:
    """A wait for `total` pieces of work. `activity` names it, as in "compiling GPU kernels"."""

    def __init__(self, activity: str, total: int) -> None:
        global _spell
        if monotonic() - _spell.last_update > _PAUSE_SECONDS:
            _spell = _Spell()
        _spell.last_update = monotonic()
        self._activity, self._spell = activity, _spell
        self._earlier, self._total = _spell.done[activity], total

    def update(self, done: int) -> None:
        spell, now = self._spell, monotonic()
        spell.done[self._activity] = done = self._earlier + done
        spell.silent_seconds += now - spell.last_update
        spell.last_update = now
        if spell.silent_seconds < _SECONDS_PER_LINE:
            return
        spell.silent_seconds = 0.0
        if flag("OCNN_PROGRESS") and not _is_quiet.get() and sys.stderr:
            count = f"{done} of {self._earlier + self._total} so far"
            line = f"ocnn: {self._activity}, {count} (OCNN_PROGRESS=0 hides this)"
            print(line, file=sys.stderr, flush=True)


@contextlib.contextmanager
def quiet_waits() -> Iterator[None]:
    """For a caller that shows its own progress, or was asked to show none."""
    token = _is_quiet.set(True)
    try:
        yield
    finally:
        _is_quiet.reset(token)
