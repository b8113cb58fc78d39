"""Copies what Python prints to `run`, for the end of standard output in the report.

`run` does not see a standard output that is a terminal, nor what a killed process had left in its buffer, and cannot
tell standard output from standard error in one file. The stream stays the same object on the same descriptor, and gets
the same bytes at the same moments.
"""

import atexit
import io
import os
import sys
import time
from _thread import start_new_thread
from collections import deque
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torchward.findings.interruptions import is_interruption
from torchward.guard.stdio import STDOUT_VARIABLE
from torchward.record import channel, events

_SENDS_PER_SECOND = 100  # Beyond this, the lines wait for the next second, and only the last of them are sent.
_KEPT_WRITES = 1000
_KEPT_CHARACTERS = 16_000


def install(torch: ModuleType) -> None:
    stream, setting = sys.__stdout__, os.environ.get(STDOUT_VARIABLE, "")
    if not setting or type(stream) is not io.TextIOWrapper or stream.closed:
        return
    status = os.fstat(stream.fileno())
    if setting == f"{status.st_dev} {status.st_ino}":  # Not in a child whose output the job reads for itself.
        copier = _Copier(stream.write)
        stream.write = copier.write  # type: ignore[method-assign]
        atexit.register(copier.send, final=True)


def hide_from_compiler(dynamo: Any) -> None:
    """A print inside a compiled function would otherwise have `torch.compile` compile the copier, again and again."""
    from torchward.resume.steps.internals import never_compile

    never_compile(dynamo, _Copier.write)
    _Copier.add = dynamo.disable(_Copier.add)  # type: ignore[method-assign]


class _Copier:
    def __init__(self, original: Callable[[str], int]) -> None:
        self._original, self._pid = original, os.getpid()
        self._writes: deque[str] = deque(maxlen=_KEPT_WRITES)
        self._second = self._sends = 0

    def write(self, text: str, /) -> int:
        try:
            written = self._original(text)
        except BaseException as error:  # Keep this frame out of the job's traceback, as of a BrokenPipeError.
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise
        self.add(text)
        return written

    def add(self, text: str) -> None:
        self._writes.append(text if len(text) <= _KEPT_CHARACTERS else _last_lines(text))
        if "\n" in text or "\r" in text:
            if self._second != (second := int(time.monotonic())):
                self._second, self._sends = second, 0
            self._sends += 1
            if self._sends <= _SENDS_PER_SECOND + 1:
                self.send(later=self._sends > _SENDS_PER_SECOND)

    def send(self, *, later: bool = False, final: bool = False) -> None:
        """Send whole lines, so that those of several ranks do not mix. A forked worker sends nothing."""
        try:
            if os.getpid() != self._pid:
                return
            if later:
                start_new_thread(self._send_after_a_second, ())
            elif channel.has_room():
                has_dropped = len(self._writes) == _KEPT_WRITES
                text = "".join([self._writes.popleft() for _ in range(len(self._writes))])
                end = len(text) if final else max(text.rfind("\n"), text.rfind("\r")) + 1
                self._writes.extendleft(filter(None, [text[end:]]))
                if end:
                    channel.send(
                        events.Printed(_last_lines(text[:end]) if has_dropped or end > _KEPT_CHARACTERS else text[:end])
                    )
        except Exception as error:  # Nothing is reported, since that could print.
            if is_interruption(error):
                raise

    def _send_after_a_second(self) -> None:
        time.sleep(1)
        self.send()


def _last_lines(text: str) -> str:
    """Leave out the line that is cut, since half of a secret could not be masked."""
    return "\n[...]\n" + text[-_KEPT_CHARACTERS:].partition("\n")[2]
