"""Resource limits: what `ulimit` shows."""

import sys
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

Resource = Literal["AS", "DATA", "FSIZE", "NOFILE", "NPROC"]


@dataclass(frozen=True)
class Limit:
    """None is unlimited. A process may raise its own `soft` limit as far as `hard`."""

    soft: int | None = None
    hard: int | None = None


def rlimit(name: Resource, pid: int | None = None) -> Limit:
    """RLIMIT_`name` of process `pid`. Where that cannot be read, this process's own, which its children inherit."""
    if sys.platform == "win32":
        return Limit()
    import resource

    which = getattr(resource, f"RLIMIT_{name}")
    values = resource.getrlimit(which)
    if sys.platform == "linux" and pid:
        with suppress(OSError):
            values = resource.prlimit(pid, which)
    return Limit(*(None if value == resource.RLIM_INFINITY or value < 0 else value for value in values))
