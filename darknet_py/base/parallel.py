"""Ordered parallel mapping on threads, in constant memory.

Threads are sufficient, because OpenCV, OpenVINO and torch release the GIL.
"""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import cv2

from darknet_py.base.errors import DarknetError

_thread_limits: list[int] = []


def get_core_count() -> int:
    """Return the number of usable cores, within the affinity mask and the container quota.

    Python follows the current affinity mask, and only OpenCV reads the quota.
    """
    return min([os.process_cpu_count() or 1, cv2.getNumberOfCPUs(), *_thread_limits])


@contextmanager
def using_threads(count: int | None) -> Iterator[None]:
    """Limit the threads that run networks and process images within the block.

    Args:
        count: The maximum number of threads, or None to leave the limit unchanged.

    Raises:
        DarknetError: `count` is not None or an integer >= 1.
    """
    if count is None:
        yield
        return
    if not isinstance(count, int) or count < 1:
        raise DarknetError("threads", f"expected an integer >= 1, got {count!r}")
    previous_count = cv2.getNumThreads()
    _thread_limits.append(count)
    cv2.setNumThreads(get_core_count())
    try:
        yield
    finally:
        _thread_limits.remove(count)
        cv2.setNumThreads(previous_count)


def map_ordered[T, R](
    function: Callable[[T], R], items: Iterable[T], thread_count: int, prefetch_count: int = 0
) -> Iterator[R]:
    """Map `function` over `items` on threads, at most `prefetch_count` ahead of the caller."""
    for get_result in submit_ordered(function, items, thread_count, prefetch_count):
        yield get_result()


def submit_ordered[T, R](
    function: Callable[[T], R], items: Iterable[T], thread_count: int, prefetch_count: int = 0
) -> Iterator[Callable[[], R]]:
    """Yield for each item a callable that waits for its result or raises its exception.

    If `thread_count` is 0, `function` runs when that callable is called.
    """
    if thread_count < 1:
        yield from (partial(function, item) for item in items)
        return
    pool = ThreadPoolExecutor(thread_count)
    try:
        futures = (pool.submit(function, item) for item in items)
        for future in _prefetch_items(futures, prefetch_count or 2 * thread_count):
            yield future.result
    finally:
        pool.shutdown(cancel_futures=True)


def _prefetch_items[T](items: Iterable[T], prefetch_count: int) -> Iterator[T]:
    """Yield each of `items` after `prefetch_count` later items have been read."""
    buffer: deque[T] = deque()
    try:
        for item in items:
            buffer.append(item)
            if len(buffer) > prefetch_count:
                yield buffer.popleft()
    except Exception:
        yield from buffer  # the items before the error must still be yielded
        raise
    yield from buffer
