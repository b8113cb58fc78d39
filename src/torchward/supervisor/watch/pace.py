"""Limit repeated work to a fraction of one core, however much each round costs."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

_BURST_SECONDS = 15.0  # The budget that was left unused in this much time can be spent at once.


class Pace:
    def __init__(self, share: float) -> None:
        self._share = share
        self._free_from = float("-inf")

    def allows(self) -> bool:
        return time.monotonic() >= self._free_from

    @contextmanager
    def charging(self) -> Iterator[None]:
        """Charge this thread's CPU time inside the block against the budget."""
        started = time.thread_time()
        try:
            yield
        finally:
            rest = (time.thread_time() - started) / self._share
            self._free_from = max(self._free_from, time.monotonic() - _BURST_SECONDS) + rest
