"""Find out whether a live process is writing a file or a checkpoint folder."""

import os
import sys
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress

from torchward.findings.debug import debug

_LOCAL_FILE_SYSTEMS = frozenset({"ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "tmpfs", "ramfs", "overlay"})
_LOCK_TRIES = 3
_LOCK_PAUSE_SECONDS = 0.01

_marks: set[int] = set()


@contextmanager
def writing(folder: str) -> Iterator[None]:
    """Mark `folder` as in progress until the block ends or this process dies.

    The mark is a shared lock on the folder itself: any number of ranks may hold it, it follows a rename, and it leaves
    no file. Where such a lock is not possible (Windows, a full disk, some network mounts), the block runs without one.
    """
    fd = -1
    if sys.platform != "win32":
        import fcntl

        try:
            fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
            _marks.add(fd)
            _lock(fd, fcntl.LOCK_SH)
        except OSError as error:
            debug("%s is not marked as in progress: %s", folder, error)
    try:
        yield
    finally:
        if fd in _marks:
            _marks.remove(fd)
            os.close(fd)


def is_marked(folder: str) -> bool:
    """Whether a process is inside `writing(folder)`."""
    if sys.platform == "win32":
        return False
    import fcntl

    with suppress(OSError):
        fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            return not _lock(fd, fcntl.LOCK_EX)
        finally:
            os.close(fd)
    return False


def are_visible(*paths: str) -> bool:
    """Whether any writer of these paths would be visible, which needs Linux and a local file system."""
    from torchward.host.disks.mounts import mount_holding, read_mounts

    mounts = read_mounts()
    holders = (mount_holding(os.path.realpath(path), mounts) for path in paths)
    return all(mount is not None and mount.type in _LOCAL_FILE_SYSTEMS for mount in holders)


def any_open_for_writing(paths: Collection[str]) -> bool:
    """Whether a process on this machine holds one of these files open for writing. Only Linux can tell."""
    # On a network mount, a lease is refused for other reasons too.
    if are_visible(*paths) and None not in (answers := [_refuses_lease(path) for path in paths]):
        return any(answers)
    real_paths = {os.path.realpath(path) for path in paths}
    names = {os.path.basename(path) for path in real_paths}
    for link in _descriptors():
        with suppress(OSError):
            # The link's mode shows how the file was opened. Compare names first: a stat can hang on a dead mount.
            if os.path.basename(os.readlink(link)) in names and os.lstat(link).st_mode & 0o200:
                held = os.stat(link)
                if any(os.path.exists(path) and os.path.samestat(held, os.stat(path)) for path in real_paths):
                    return True
    return False


def is_open(path: str) -> bool:
    """Whether any process may have a local file open or mapped, even only to read. False on other file systems."""
    return are_visible(path) and _refuses_lease(path, exclusive=True) is not False


def _refuses_lease(path: str, *, exclusive: bool = False) -> bool | None:
    """Whether the kernel refuses a lease on a file, which also reveals processes in other containers.

    A read lease is refused while the file is open for writing, and an `exclusive` one while it is open at all.
    Returns None if a lease cannot be asked for, as on another user's file.
    """
    if sys.platform != "linux":
        return None
    import fcntl
    import signal

    try:
        with open(path, "rb", buffering=0) as file:
            # A process that opens the file now signals this one. The default signal, SIGIO, would kill it.
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK if exclusive else fcntl.F_RDLCK)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except OSError as error:
        return True if isinstance(error, BlockingIOError) else None
    return False


def _descriptors() -> Iterator[str]:
    for pid in filter(str.isdigit, os.listdir("/proc") if sys.platform == "linux" and os.path.isdir("/proc") else ()):
        with suppress(OSError):
            yield from [f"/proc/{pid}/fd/{fd}" for fd in os.listdir(f"/proc/{pid}/fd")]


def _lock(fd: int, kind: int) -> bool:
    """Try several times, because `is_marked` in another process also holds the lock for an instant."""
    if sys.platform == "win32":
        return False
    import fcntl

    for _ in range(_LOCK_TRIES):
        try:
            fcntl.flock(fd, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(_LOCK_PAUSE_SECONDS)
        else:
            return True
    return False


def _drop_marks() -> None:
    """Close the marks in a forked child, so that a DataLoader worker that outlives its parent does not hold them."""
    while _marks:
        os.close(_marks.pop())


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_drop_marks)
