"""Raising the soft limit on open files: each tensor that comes from a worker holds a descriptor while it lives."""

import sys
from contextlib import suppress
from types import ModuleType

# Not the hard limit, which may be a billion: some programs close every possible descriptor when they start.
_WANTED = (65_536, 10_240)  # The second is the most that older macOS allows.


def install(torch: ModuleType) -> None:
    if sys.platform == "win32":
        return
    import resource

    for wanted in _WANTED:
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if soft != resource.RLIM_INFINITY and soft < wanted:
            with suppress(OSError, ValueError):
                limit = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
                resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
