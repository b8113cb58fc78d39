"""How code inside a job speaks to the user: through `run` where there is one, and otherwise on standard error."""

import mmap
import sys
import zlib
from contextlib import suppress

from torchward.findings import Finding, as_text, printable
from torchward.record import channel, events

_said = mmap.mmap(-1, 1 << 16)  # A flag for each hash. Forked children share it, so workers do not repeat one another.


def is_first_time(topic: str) -> bool:
    """Return True the first time that this process, or one forked from it, asks about `topic`."""
    flag = zlib.crc32(topic.encode(errors="replace")) % len(_said)
    if _said[flag]:
        return False
    _said[flag] = 1
    return True


def notice(text: str, topic: str | None = None) -> None:
    """Say `text`, once for each topic."""
    if is_first_time(topic or text) and not channel.send(events.Notice(text)):
        _print(printable(text))


def warn(finding: Finding, topic: str | None = None) -> None:
    """Report a fault that the job survives, but that its owner should hear of now."""
    if (topic is None or is_first_time(topic)) and not channel.send(events.Trouble(finding)):
        _print(as_text(finding))


def _print(text: str) -> None:
    with suppress(AttributeError, OSError, ValueError, RuntimeError):  # Closed, full, or interrupted in mid-write.
        sys.stderr.write(f"torchward: {text}\n")
        sys.stderr.flush()
