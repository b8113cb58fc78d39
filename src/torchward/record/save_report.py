"""Telling `run` when a save starts and how it ends."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from torchward.findings import Finding, SaveError
from torchward.record import channel, events, messages
from torchward.storage.locations import is_url

# Preprocessing scripts save thousands of tiny files. Past `_BURST` of them in a row, one a second is reported.
_BURST = 50
_TINY_BYTES = 1 << 20
_PAUSE_SECONDS = 1.0


class _SaveCounts(threading.local):
    saving = 0
    tiny_in_a_row = 0
    last_reported = 0.0


_thread = _SaveCounts()

before_save: list[Callable[[], None]] = []
"""Called before each save is announced. The guard reports the current step here."""


def is_saving() -> bool:
    """Whether this thread is inside a `SaveReport` block."""
    return _thread.saving > 0


@contextmanager
def saving_thread() -> Iterator[None]:
    """Count the block as a save for `is_saving`, without reporting it."""
    _thread.saving += 1
    try:
        yield
    finally:
        _thread.saving -= 1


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
        self._began_at = time.monotonic()
        self.started = False

    def __enter__(self) -> "SaveReport":
        in_burst = _thread.tiny_in_a_row > _BURST and self._began_at - _thread.last_reported < _PAUSE_SECONDS
        if not in_burst:
            self.start()
        _thread.saving += 1
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        _thread.saving -= 1
        tiny = error is None and self.size <= _TINY_BYTES
        _thread.tiny_in_a_row = _thread.tiny_in_a_row + 1 if tiny else 0
        if tiny and not self.started:
            return
        if error is None:
            self.start()
            channel.send(events.SaveFinished(self.path, self.size, time.monotonic() - self._began_at))
        else:
            own = error.findings[0] if isinstance(error, SaveError) and error.findings else None
            self.fail(self.finding or own)

    def fail(self, finding: Finding | None) -> None:
        self.start()
        channel.send(events.SaveFailed(self.path, finding))

    def expect(self, size: int | None) -> None:
        """Report a large save even in a burst of tiny ones."""
        if size is not None and size > _TINY_BYTES:
            self.start()

    def set_waiting(self, waiting: bool) -> None:
        channel.send(events.SaveWaiting(waiting))

    def start(self) -> None:
        """Tell `run` that the save has begun, unless it knows."""
        if not self.started:
            self.started, _thread.last_reported = True, self._began_at
            for report in before_save:
                report()
            channel.send(events.SaveStarted(self.path))
