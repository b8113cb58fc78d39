"""Resource limits, as shown by `ulimit`."""

import sys
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

RlimitName = Literal["AS", "DATA", "FSIZE", "NOFILE", "NPROC"]


@dataclass(frozen=True)
class Limit:
    """None means unlimited. A process may raise its `soft` limit up to `hard`."""

    soft: int | None = None
    hard: int | None = None


def rlimit(name: RlimitName, pid: int | None = None) -> Limit:
    """Read RLIMIT_`name` of process `pid`, or else this process's limit, which its children inherit."""
    if sys.platform == "win32":
        return Limit()
    import resource

    which = getattr(resource, f"RLIMIT_{name}")
    values = resource.getrlimit(which)
    if sys.platform == "linux" and pid:
        with suppress(OSError):
            values = resource.prlimit(pid, which)
    return Limit(*(None if value == resource.RLIM_INFINITY or value < 0 else value for value in values))
