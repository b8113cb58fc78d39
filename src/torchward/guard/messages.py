"""How the guard speaks: through `run` where there is one, else on standard error, and in the job's own exceptions."""

import mmap
import sys
import zlib
from contextlib import suppress

from torchward.findings import Finding, as_text, printable
from torchward.record import channel

_said = mmap.mmap(-1, 1 << 16)  # A flag for each hash. Forked children share it, so workers do not repeat one another.


def is_news(subject: str) -> bool:
    """True the first time that this process, or one forked from it, asks about `subject`."""
    flag = zlib.crc32(subject.encode(errors="replace")) % len(_said)
    if _said[flag]:
        return False
    _said[flag] = 1
    return True


def notice(text: str) -> None:
    """Say `text` once."""
    if is_news(text) and not channel.send("notice", text=text):
        _print(printable(text))


def trouble(finding: Finding) -> None:
    """Tell of something that the job survives, but that its owner should hear of now."""
    if not channel.send("trouble", finding=finding.to_dict()):
        _print(as_text(finding))


def explain(error: BaseException, finding: Finding) -> None:
    """Have `finding` printed with `error`. `run` ends its output with the fixes, so under it they are left out."""
    if channel.descriptor() is None:
        add_note(error, as_text(finding))
    else:
        add_note(error, "\n  ".join(map(printable, (finding.summary, *finding.details))))


def add_note(error: BaseException, text: str) -> None:
    """Have `text` printed with `error`, even by a parent process that only gets its traceback."""
    note = f"torchward: {text}"
    if sys.version_info >= (3, 11):
        error.add_note(note)
    elif isinstance(error, OSError) and error.strerror is not None:
        error.strerror += f"\n{note}"
    elif not isinstance(error, KeyError) and all(isinstance(part, str) for part in error.args):
        error.args = (*error.args[:-1], "\n".join((*error.args[-1:], note)))
    else:  # Handlers read a key, or a code, from its place.
        error.args = (*error.args, note)


def _print(text: str) -> None:
    with suppress(AttributeError, OSError, ValueError):  # Standard error may be gone, closed, or on the full disk.
        sys.stderr.write(f"torchward: {text}\n")
        sys.stderr.flush()
