"""A few threads that live for one `with` block, to do I/O while the caller does something else.

Unlike `ThreadPoolExecutor`, this works in an exit handler and at the limit on threads, by running the work inline.
Ctrl-C never leaves a thread behind that could write to a descriptor or buffer after it has been reused.
"""

import os
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")

_MAX_THREADS = 8  # Memory and disks are saturated before that, and each rank on a machine has its own pool.


def cores() -> int:
    """Return how many threads to use for CPU-bound work."""
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(usable, _MAX_THREADS)


class ThreadPool:
    """Work starts in the order given. At the end of the block, what has started is awaited, and the rest dropped."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._queue: queue.SimpleQueue[tuple[Future[Any], Callable[..., Any], tuple[Any, ...]] | None]
        self._queue = queue.SimpleQueue()
        self._busy: list[threading.Lock] = []
        self._closed = False

    def __enter__(self) -> "ThreadPool":
        return self

    def submit(self, work: Callable[..., T], *arguments: Any) -> Future[T]:
        if len(self._busy) < self._size:
            self._start_thread()
        future: Future[T] = Future()
        if self._busy:
            self._queue.put((future, work, arguments))
        else:
            future.set_result(work(*arguments))
        return future

    def __exit__(self, *exception: object) -> None:
        self._closed = True
        self._queue.put(None)
        interrupt = None
        while self._busy:
            try:
                with self._busy[-1]:  # Not Thread.join: before Python 3.13, an interrupted one never waits again.
                    self._busy.pop()
            except BaseException as error:
                interrupt = error
        if interrupt is not None:
            raise interrupt

    def _start_thread(self) -> None:
        self._busy.append(busy := threading.Lock())
        with suppress(RuntimeError):
            threading.Thread(target=self._work, args=(busy,), name="torchward-io", daemon=True).start()
            return
        self._busy.pop()
        self._size = len(self._busy)

    def _work(self, busy: threading.Lock) -> None:
        while (item := self._queue.get()) is not None:
            with busy:
                if not self._closed:
                    _run(*item)
            del item
        self._queue.put(None)


def _run(future: Future[T], work: Callable[..., T], arguments: tuple[Any, ...]) -> None:
    try:
        future.set_result(work(*arguments))
    except BaseException as error:
        future.set_exception(error)
