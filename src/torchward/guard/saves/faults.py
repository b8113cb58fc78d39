"""Finding the true errno under a library's own exception, and printing the cause with that exception."""

import errno
import re
import sys
import traceback

from torchward.findings import Finding
from torchward.findings.interruptions import is_interruption
from torchward.guard import messages
from torchward.guard.safety import contained
from torchward.record.channel import current_rank
from torchward.storage.failure import NO_SPACE, WriteError

WRITE_FAULTS = NO_SPACE | {errno.EFBIG, errno.EROFS, errno.EIO, errno.ESTALE}
"""The errors that only a failing disk gives. A missing or forbidden file may be one that the save was reading."""

_RUST_ERROR = re.compile(r"\(os error (\d+)\)|Os \{ code: (\d+)")


def chain(error: BaseException) -> list[BaseException]:
    """Return `error` and its causes, without any exception that was already being handled when the save began."""
    running = {frame for frame, _ in traceback.walk_stack(sys._getframe())}
    links = [error]
    while (link := links[-1].__cause__ or links[-1].__context__) is not None and link not in links:
        if link.__traceback__ is not None and link.__traceback__.tb_frame in running:
            break
        links.append(link)
    return links


def errno_under(error: BaseException) -> int | None:
    """Return the errno that `error` comes from. Libraries written in Rust give it only as text."""
    if is_interruption(error):
        return None
    for link in chain(error):
        if isinstance(link, OSError) and link.errno is not None:
            return link.errno
        if sys.platform != "win32" and (match := _RUST_ERROR.search(str(link))):
            return int(match[1] or match[2])
    return None


def explain(error: BaseException, failure: WriteError, path: str) -> Finding | None:
    """Attach the cause to `error` as a note, and return it."""
    with contained("the cause of a failed save"):
        if (finding := failure.describe(path, current_rank())) is not None:
            messages.explain(error, finding)
        return finding
    return None
