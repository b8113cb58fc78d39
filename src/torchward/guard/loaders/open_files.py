"""Raising the soft limit on open files: each live tensor that came from a worker holds a file descriptor."""

import sys
from contextlib import suppress
from types import ModuleType

# The hard limit may be a billion, which would stall programs that close every possible descriptor at start-up.
_LIMITS_TO_TRY = (65_536, 10_240)  # The second is the most that older macOS allows.


def install(torch: ModuleType) -> None:
    if sys.platform == "win32":
        return
    import resource

    for wanted in _LIMITS_TO_TRY:
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if soft != resource.RLIM_INFINITY and soft < wanted:
            with suppress(OSError, ValueError):
                limit = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
                resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
