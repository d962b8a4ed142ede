"""Working ahead in other threads, with a bounded number of results in memory."""

import ctypes
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def map_ahead(function: Callable[[T], R], items: Iterable[T], threads: int) -> Iterator[R]:
    """Like `map`, but works on the next `threads` items while the caller has a result."""
    pool, pending = ThreadPoolExecutor(threads, "ocnn"), deque[Future[R]]()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def read_ahead(items: Iterable[T]) -> Iterator[T]:
    """The `items`, of which another thread makes the next while the caller has one."""
    iterator = iter(items)
    with ThreadPoolExecutor(1, "ocnn") as pool:
        pending = pool.submit(lambda: [next(iterator)])
        while not isinstance(pending.exception(), StopIteration):
            (item,) = pending.result()
            pending = pool.submit(lambda: [next(iterator)])
            yield item


def return_free_memory() -> None:
    """glibc keeps what each thread has freed, in up to eight heaps a core, until it is asked."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
