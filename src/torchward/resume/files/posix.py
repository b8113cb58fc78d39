"""The calls and flags of this package that Windows lacks. `run` refuses `--resume` there."""

import sys
from typing import Any

if sys.platform == "win32":

    def __getattr__(name: str) -> Any:
        raise AttributeError(f"Windows has no {name}")

else:
    from fcntl import F_GETFL, LOCK_EX, LOCK_NB, LOCK_UN, fcntl, flock, lockf
    from mmap import MAP_SHARED, PROT_READ, PROT_WRITE
    from os import O_ACCMODE, O_DIRECTORY, pread, register_at_fork

    __all__ = [
        "F_GETFL", "LOCK_EX", "LOCK_NB", "LOCK_UN", "MAP_SHARED", "O_ACCMODE", "O_DIRECTORY", "PROT_READ", "PROT_WRITE",
        "fcntl", "flock", "lockf", "pread", "register_at_fork",
    ]  # fmt: skip
