"""Names for temporary files, and the cleanup of those that a killed process left behind."""

import functools
import os
import re
import sys
import time
import zlib
from contextlib import suppress

from torchward.host.disks.file_systems import file_system_of
from torchward.storage import syscalls
from torchward.storage.claims import claim as claim

# The name contains nothing of the target's name, so that neither `model*` nor `*.pt` matches it.
_NAME = re.compile(r"\.torchward-([0-9a-f]{8})-[0-9a-f]{16}~")

JOURNAL_SUFFIX = "pending~"
"""A temporary file with a journal entry beside it is needed for recovery, and is never swept."""

ABANDONED_AFTER_SECONDS = 3600
"""Locks may not reach across machines (Lustre's `localflock`, NFS's `nolock`), so another's file must also be old."""

# A folder is listed again only after this many times as long as its last listing took: 1% of a loop of tiny saves.
_REST_FACTOR = 100
_REMEMBERED_FOLDERS = 1024
_next_sweep: dict[str, float] = {}


def temporary_path(folder: str) -> str:
    return os.path.join(folder, f".torchward-{_machine()}-{os.urandom(8).hex()}~")


def is_temporary(name: str) -> bool:
    return _NAME.fullmatch(name) is not None


def is_from_this_machine(name: str) -> bool:
    """Whether a temporary name was made since this machine booted, so that its lock tells if its writer lives."""
    return name.startswith(f".torchward-{_machine()}-")


def sweep(folder: str, *, now: bool = False) -> None:
    """Delete the temporary files in `folder` whose writers are dead. Without `now`, a folder just swept is skipped."""
    started = time.monotonic()
    if not now and started < _next_sweep.get(folder, 0):
        return
    with suppress(OSError):
        for name in os.listdir(folder):
            if name.startswith(".torchward-") and is_temporary(name):
                with suppress(OSError):
                    _remove_if_abandoned(os.path.join(folder, name))
    if len(_next_sweep) >= _REMEMBERED_FOLDERS:
        _next_sweep.clear()
    _next_sweep[folder] = started + (time.monotonic() - started) * _REST_FACTOR


def _remove_if_abandoned(path: str) -> None:
    if os.path.lexists(path + JOURNAL_SUFFIX):
        return
    abandoned = time.time() - os.lstat(path).st_mtime > ABANDONED_AFTER_SECONDS
    if sys.platform == "win32":  # A writer has to close its file before the rename, and so gives up the lock.
        if abandoned:
            syscalls.unlink(path)
        return
    shared = file_system_of(path).is_bucket  # There, opening a file for writing may start an upload.
    fd = syscalls.open(path, (os.O_RDONLY if shared else os.O_WRONLY) | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        with suppress(OSError):
            abandoned = claim(fd, shared=shared) and (abandoned or is_from_this_machine(os.path.basename(path)))
        if abandoned:
            syscalls.unlink(path)
    finally:
        syscalls.close(fd)


@functools.cache
def _machine() -> str:
    """Identify the running kernel, which containers share even though their host names differ."""
    try:
        with open("/proc/sys/kernel/random/boot_id", "rb") as file:
            identity = file.read()
    except OSError:
        import platform

        identity = os.fsencode(platform.node())
    return f"{zlib.crc32(identity):08x}"
