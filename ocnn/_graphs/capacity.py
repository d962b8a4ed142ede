"""How much room a graph has for each count of rows, and when that room has to change."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

# Of the first capture and of each later one. Batches of one size waste little, and growing ones
# need few captures.
_HEADROOM = (1.04, 1.2, 1.3)
# Small levels vary most, and rows cost next to nothing there.
_SPARE_ROWS = 256
# Graphs shrink when this many calls in a row use less than half of their room. The number doubles
# each time, so that sizes that come and go stop causing captures.
_FIRST_PATIENCE = 50


class Extent(NamedTuple):
    """A number of rows: `factor` times one of a segment's counts, or times the capacity for it."""

    slot: int
    factor: int = 1

    def rows(self, counts: Sequence[int]) -> int:
        return self.factor * counts[self.slot]


class Room:
    """Follows the counts of one segment, and chooses capacities for them."""

    def __init__(self) -> None:
        self.capacities: list[int] = []
        self._largest: list[int] = []
        self._growths = 0
        self._small_calls: list[list[int]] = []
        self._patience = _FIRST_PATIENCE

    def suits(self, counts: list[int]) -> bool:
        """Notes a call, and tells whether the present capacities are to serve it."""
        self._largest = list(map(max, self._largest or counts, counts))
        if not self._holds(counts):
            return False
        if 2 * (sum(counts) + _SPARE_ROWS * len(counts)) > sum(self.capacities):
            self._small_calls.clear()
            return True
        self._small_calls.append(counts)
        if len(self._small_calls) < self._patience:
            return True
        self._largest = [max(column) for column in zip(*self._small_calls, strict=True)]
        self._patience *= 2
        return False

    def resize(self, fixed_rows: Iterable[int]) -> None:
        """Chooses capacities for the calls that were noted.

        They are odd, and no two extents or `fixed_rows` come out equal. So the length of a tensor
        tells which count applies to it.
        """
        headroom = _HEADROOM[min(self._growths, len(_HEADROOM) - 1)]
        taken, self.capacities = set(fixed_rows), []
        for count in self._largest:
            rows = int(count * headroom) + _SPARE_ROWS | 1
            while rows in taken or 8 * rows in taken:
                rows += 2
            taken.add(rows)
            self.capacities.append(rows)
        self._growths += 1
        self._small_calls.clear()

    def _holds(self, counts: list[int]) -> bool:
        return bool(self.capacities) and all(map(int.__lt__, counts, self.capacities))
