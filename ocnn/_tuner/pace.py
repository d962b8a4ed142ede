"""When a run has lasted long enough to repay specialised kernels, and then searches."""

import contextlib
import math
from collections.abc import Iterator
from time import monotonic

_SECONDS_BETWEEN_LOOKS = 0.05
# A longer pause between two convolutions counts as this much work, since a notebook may be idle.
_LONGEST_PAUSE = 0.25
# Compiling begins after this much work without a new layer. A whole network then makes one batch,
# and a script that ends sooner starts no process.
_WORK_BEFORE_COMPILING = 1.0
# A search gains a few per cent of a kernel's time. So searches get one slice of time after each
# stretch of work, which is short enough not to stall a step.
_WORK_BETWEEN_SEARCHES, _SEARCH_SLICE = 100.0, 0.5


class Pace:
    """A clock that runs while convolutions do, and the time that it allows for searches."""

    def __init__(self) -> None:
        self._last_look = -math.inf
        self._worked = self._last_order = self._last_slice = self._allowance = 0.0

    def look(self) -> bool:
        """Advances the clock. False if that was done a moment ago, and so nothing is new."""
        pause = monotonic() - self._last_look
        if pause < _SECONDS_BETWEEN_LOOKS:
            return False
        self._last_look = monotonic()
        self._worked += min(pause, _LONGEST_PAUSE)
        return True

    def note_order(self) -> None:
        self._last_order = self._worked

    @property
    def may_compile(self) -> bool:
        return self._worked - self._last_order >= _WORK_BEFORE_COMPILING

    def grant_slice(self) -> bool:
        """Allows more searching, if that is due. An overrun is taken from the next slices."""
        if self._worked - self._last_slice < _WORK_BETWEEN_SEARCHES:
            return False
        self._last_slice = self._worked
        self._allowance = min(self._allowance + _SEARCH_SLICE, _SEARCH_SLICE)
        return self.may_search

    @property
    def may_search(self) -> bool:
        return self._allowance > 0

    @contextlib.contextmanager
    def searching(self) -> Iterator[None]:
        start = monotonic()
        try:
            yield
        finally:
            self._allowance -= monotonic() - start
