"""What a model gets when it asks how many rows a padded tensor has."""

from typing import Any, NoReturn, Protocol

from ocnn._graphs.refusal import NotGraphable

USES_ROW_COUNT = "it computes with a number of rows, which a graph would keep from its first batch"


class _Listener(Protocol):
    converted_row_count: bool

    def assume_two_rows(self, rows: int) -> None: ...


class RowCount:
    """A number of rows that may serve as a size, as in `x.view(x.shape[0], -1)`, and little else.

    PyTorch reads it through `__index__`. So would `range`, and the listener must find out which.
    """

    def __init__(self, rows: int, listener: _Listener) -> None:
        self._rows, self._listener = rows, listener

    def __index__(self) -> int:
        self._listener.converted_row_count = True
        return self._rows

    def __bool__(self) -> bool:
        return self != 0

    def __eq__(self, other: object) -> bool:
        if isinstance(other, RowCount) and other._rows == self._rows:
            return True
        return not self._exceeds(other)

    def __gt__(self, other: object) -> bool:
        return self._exceeds(other)

    def __lt__(self, other: object) -> bool:
        return not self._exceeds(other)

    __ge__, __le__ = __gt__, __lt__

    def _exceeds(self, other: object) -> bool:
        """A guard against an empty input is safe, since such calls run eagerly."""
        if not isinstance(other, int) or other > 1:
            self._refuse()
        self._listener.assume_two_rows(self._rows)
        return True

    def _refuse(self, *args: Any) -> NoReturn:
        raise NotGraphable(USES_ROW_COUNT)

    __int__ = __float__ = __hash__ = __neg__ = __array__ = __repr__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = __rpow__ = _refuse
