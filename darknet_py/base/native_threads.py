"""Using compiled libraries safely from several threads, and after a fork.

A C++ extension initializes its static variables on first use. If an initializer releases the GIL,
as that of OpenVINO's `Type.to_dtype` does, a second thread can take the GIL and then wait for the
initializer, which needs the GIL to finish. Both threads then wait forever, so first uses are
serialized.

A library's thread pool does not survive a fork: the child has the pool but none of its threads.
Nor is a lock that another thread held at the fork ever released, so a fork waits for native calls.
"""

import ctypes
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps

# Held for a library's setup and for each first call. Its holder must not wait for another thread.
FIRST_USE_LOCK = threading.RLock()

_fork_lock = threading.RLock()  # held during a fork, so that no native call starts
_calling_threads: set[int] = set()


@contextmanager
def defer_forks() -> Iterator[None]:
    """Make a fork in another thread wait for this block, which must not take FIRST_USE_LOCK."""
    with _fork_lock:
        _calling_threads.add(threading.get_ident())
    try:
        yield
    finally:
        _calling_threads.discard(threading.get_ident())


def _prepare_fork() -> None:
    FIRST_USE_LOCK.acquire()
    _fork_lock.acquire()
    while _calling_threads - {threading.get_ident()}:
        time.sleep(0.001)


def _finish_fork() -> None:
    _fork_lock.release()
    FIRST_USE_LOCK.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_prepare_fork, after_in_parent=_finish_fork, after_in_child=_finish_fork
    )


def serialize_first_call[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Wrap `function` so that its calls hold FIRST_USE_LOCK until one of them has returned."""
    has_returned = False

    @wraps(function)
    def call_function(*args: P.args, **kwargs: P.kwargs) -> R:
        nonlocal has_returned
        if not has_returned:
            with FIRST_USE_LOCK:
                if not has_returned:
                    result = function(*args, **kwargs)
                    has_returned = True
                    return result
        return function(*args, **kwargs)

    return call_function


class NativeThreadPool:
    """Tracks whether a library's thread pool was started in this process or before a fork."""

    def __init__(self) -> None:
        self._owner_pid: int | None = None

    def claim_threads(self) -> bool:
        """Record the process ID on first use, and return whether this process has the threads."""
        self._owner_pid = self._owner_pid or os.getpid()
        return self._owner_pid == os.getpid()


def leak_objects(*objects: object) -> None:
    """Increment the reference count of `objects`, so they are never freed, even at exit.

    After a fork, their destructors would wait for threads that do not exist in the child.
    """
    for instance in objects:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(instance))
