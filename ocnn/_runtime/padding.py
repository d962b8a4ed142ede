"""Matrices that end in padding rows, so that one CUDA graph can serve batches of several sizes.

Such a matrix has as many rows as a *capacity*, and the number of its true rows is on the device.
No two capacities are equal, so the number of rows tells which count applies.

Padding holds finite values, and its gradient is zero. An op that works row by row, and is finite
everywhere, keeps this true without knowing of it. One that combines rows, as a batch norm does,
must ask `true_row_count`.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator

from torch import Tensor

_Lookup = Callable[[int], Tensor | None]

_lookup: contextvars.ContextVar[_Lookup | None] = contextvars.ContextVar("padding", default=None)


def true_row_count(rows: int) -> Tensor | None:
    """For a padded matrix of so many rows, the int32 scalar that counts its true ones."""
    lookup = _lookup.get()
    return None if lookup is None else lookup(rows)


def is_padding_active() -> bool:
    return _lookup.get() is not None


@contextlib.contextmanager
def padded_rows(lookup: _Lookup) -> Iterator[None]:
    """Makes `lookup` answer `true_row_count`, in this thread."""
    token = _lookup.set(lookup)
    try:
        yield
    finally:
        _lookup.reset(token)
