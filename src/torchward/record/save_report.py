"""Telling `run` when a save starts and how it ends."""

import os
import threading
import time
from contextlib import suppress

from torchward.findings import Finding, SaveError
from torchward.record import channel, events, messages
from torchward.storage.locations import is_url

# Preprocessing scripts save thousands of tiny files. Past `_BURST` of them in a row, one a second is reported.
_BURST = 50
_TINY_BYTES = 1 << 20
_PAUSE_SECONDS = 1.0


class _Thread(threading.local):
    saving = 0
    tiny_in_a_row = 0
    last_reported = 0.0


_thread = _Thread()


def is_saving() -> bool:
    """Whether this thread is inside a `SaveReport` block."""
    return _thread.saving > 0


class SaveReport:
    """Reports its `with` block as one save, and passes on the pipeline's messages (`SaveObserver`).

    Set `size` once it is known, and `finding` before failing with anything but a `SaveError`.
    """

    notice = staticmethod(messages.notice)
    warn = staticmethod(messages.warn)

    def __init__(self, path: str) -> None:
        self.path = path
        with suppress(OSError):
            self.path = path if is_url(path) else os.path.abspath(path)
        self.size = 0
        self.finding: Finding | None = None
        self._started = time.monotonic()
        self._announced = False

    def __enter__(self) -> "SaveReport":
        in_burst = _thread.tiny_in_a_row > _BURST and self._started - _thread.last_reported < _PAUSE_SECONDS
        if not in_burst:
            self._announce()
        _thread.saving += 1
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        _thread.saving -= 1
        tiny = error is None and self.size <= _TINY_BYTES
        _thread.tiny_in_a_row = _thread.tiny_in_a_row + 1 if tiny else 0
        if tiny and not self._announced:
            return
        self._announce()
        if error is None:
            channel.send(events.SaveFinished(self.path, self.size, time.monotonic() - self._started))
        else:
            own = error.findings[0] if isinstance(error, SaveError) and error.findings else None
            channel.send(events.SaveFailed(self.path, self.finding or own))

    def expect(self, size: int | None) -> None:
        """Report a large save even in a burst of tiny ones."""
        if size is not None and size > _TINY_BYTES:
            self._announce()

    def set_waiting(self, waiting: bool) -> None:
        channel.send(events.SaveWaiting(waiting))

    def _announce(self) -> None:
        if not self._announced:
            self._announced, _thread.last_reported = True, self._started
            channel.send(events.SaveStarted(self.path))
