"""Telling `run` when a save starts and how it ends, and keeping a worker's death from cutting it short."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torchward.findings import Finding
from torchward.guard.safety import contained
from torchward.record import channel

# Preprocessing scripts save thousands of tiny files. Past `_BURST` of them in a row, one a second is reported.
_BURST = 50
_TINY_BYTES = 1 << 20
_PAUSE_SECONDS = 1.0


class _Thread(threading.local):
    saving = 0
    tiny_in_a_row = 0
    last_reported = 0.0


_thread = _Thread()


class Report:
    """The block is one save. Set `size` once it is known, and `finding` before failing."""

    def __init__(self, path: str) -> None:
        self.path = path
        with suppress(OSError):
            self.path = os.path.abspath(path)
        self.size = 0
        self.finding: Finding | None = None
        self._started = time.monotonic()
        self._announced = False

    def __enter__(self) -> "Report":
        in_burst = _thread.tiny_in_a_row > _BURST and self._started - _thread.last_reported < _PAUSE_SECONDS
        if not in_burst:
            self.announce()
        _thread.saving += 1
        return self

    def expect(self, size: int | None) -> None:
        if size is not None and size > _TINY_BYTES:
            self.announce()

    def announce(self) -> None:
        if not self._announced:
            self._announced, _thread.last_reported = True, self._started
            self._send("save-started")

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        _thread.saving -= 1
        tiny = error is None and self.size <= _TINY_BYTES
        _thread.tiny_in_a_row = _thread.tiny_in_a_row + 1 if tiny else 0
        if tiny and not self._announced:
            return
        self.announce()
        if error is None:
            self._send("save-finished", bytes=self.size, seconds=time.monotonic() - self._started)
        else:
            self._send("save-failed", finding=self.finding and self.finding.to_dict())

    def _send(self, event: str, **keys: object) -> None:
        with contained("events"):
            channel.send(event, path=self.path, **keys)


def outlast_workers(signal_handling: Any) -> None:
    """`torchrun` signals a rank's workers along with it, and torch's SIGCHLD handler would raise inside the last save.

    The loader still finds them dead when it next waits for a batch.
    """
    stock: Callable[[], None] = signal_handling._error_if_any_worker_fails

    def raise_unless_saving() -> None:
        if not _thread.saving:
            stock()

    signal_handling._error_if_any_worker_fails = raise_unless_saving
