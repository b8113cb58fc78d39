"""Holding repeated work to a share of one core, whatever each round of it costs."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

_SAVED_UP_SECONDS = 15.0  # How much idle time may be spent in one burst.


class Pace:
    def __init__(self, share: float) -> None:
        self._share = share
        self._free_from = float("-inf")

    def allows(self) -> bool:
        return time.monotonic() >= self._free_from

    @contextmanager
    def charging(self) -> Iterator[None]:
        """Count this thread's processor time in the block."""
        started = time.thread_time()
        try:
            yield
        finally:
            rest = (time.thread_time() - started) / self._share
            self._free_from = max(self._free_from, time.monotonic() - _SAVED_UP_SECONDS) + rest
