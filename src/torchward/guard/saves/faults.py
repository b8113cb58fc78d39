"""A failed write's true errno: finding it under a library's own exception, and having it printed with that."""

import errno
import os
import re
import sys
import traceback
from dataclasses import replace

from torchward.findings import Finding
from torchward.guard import messages
from torchward.guard.safety import contained, is_interruption
from torchward.record.channel import current_rank
from torchward.storage.failure import NO_SPACE, describe_failure

WRITE_FAULTS = NO_SPACE | {errno.EFBIG, errno.EROFS, errno.EIO, errno.ESTALE}
"""What only a failing disk gives. A missing or forbidden file may be one that the save was reading."""

_RUST_ERROR = re.compile(r"\(os error (\d+)\)|Os \{ code: (\d+)")


class Fault(OSError):
    """A write failed. `original` is what the library raised, if it got to raise anything."""

    def __init__(self, code: int, original: BaseException | None = None) -> None:
        super().__init__(code, os.strerror(code))
        self.code = code
        self.original = original
        self.needed: int | None = None
        self.details: list[str] = []
        self.place: str | None = None  # Where the disk is, if the path leads off it.

    @classmethod
    def of(cls, error: OSError) -> "Fault":
        return error if isinstance(error, Fault) else cls(error.errno or errno.EIO)


class NotOurs(Exception):
    """Carries an exception of the job's own, such as an unpicklable object's, past the handlers of the guard's."""

    def __init__(self, original: BaseException) -> None:
        self.original = original


def chain(error: BaseException) -> list[BaseException]:
    """`error` and those that led to it, but not one that was already being handled when the save began."""
    running = {frame for frame, _ in traceback.walk_stack(sys._getframe())}
    links = [error]
    while (link := links[-1].__cause__ or links[-1].__context__) is not None and link not in links:
        if link.__traceback__ is not None and link.__traceback__.tb_frame in running:
            break
        links.append(link)
    return links


def errno_under(error: BaseException) -> int | None:
    """The errno that `error` comes from. Libraries written in Rust give it only as text."""
    if is_interruption(error):
        return None
    for link in chain(error):
        if isinstance(link, OSError) and link.errno is not None:
            return link.errno
        if sys.platform != "win32" and (match := _RUST_ERROR.search(str(link))):
            return int(match[1] or match[2])
    return None


def describe(fault: Fault, path: str) -> Finding | None:
    finding = describe_failure(fault.code, fault.place or path, needed=fault.needed, rank=current_rank())
    return finding and replace(finding, details=(*finding.details, *fault.details))


def explain(error: BaseException, fault: Fault, path: str) -> Finding | None:
    """Have the cause printed with `error`, and return it."""
    with contained("the cause of a failed save"):
        if (finding := describe(fault, path)) is not None:
            messages.explain(error, finding)
        return finding
    return None
