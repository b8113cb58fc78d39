"""A lock that lets only one job use a checkpoint folder. It is released when that job dies."""

import errno
import json
import os
import platform
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from torchward.findings import printable
from torchward.findings.debug import debug
from torchward.host.disks.file_systems import file_system_of
from torchward.storage import locations, remote, syscalls
from torchward.storage.claims import claim

NAME = ".torchward-lock"

RENEW_SECONDS = 10.0
LEASE_SECONDS = 30.0
"""Object storage has no locks, so a job renews an object there. One that stays unchanged for this long is free."""

_POLLS_PER_LEASE = 30


class Lock(Protocol):
    held: bool
    """False where the folder takes no lock. Another job may then be using it, so its files must not be swept."""

    def confirm(self) -> None:
        """Raise if another job has taken the folder."""

    def release(self) -> None: ...


def lock_folder(folder: str) -> Lock:
    """Raises `OSError` with `EBUSY` if a live job holds `folder`."""
    return _Lease(folder) if locations.is_url(folder) else _FileLock(folder)


def _this_job() -> dict[str, Any]:
    return {"host": platform.node(), "pid": os.getpid(), "pids": _pid_namespace(), "job": os.urandom(8).hex()}


def _pid_namespace() -> str | None:
    """Return a value that is equal in two processes only if they share a PID namespace."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            return f"{file.read().strip()} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return None


def _read_holder(path: str) -> dict[str, Any] | None:
    try:
        note = json.loads(remote.download_whole(path) if locations.is_url(path) else Path(path).read_bytes())
    except FileNotFoundError:
        return None
    except ValueError:
        return {}
    return note if isinstance(note, dict) else {}


def _busy(folder: str, holder: dict[str, Any] | None) -> OSError:
    who = printable(f" (process {holder.get('pid')} on {holder.get('host')})") if holder else ""
    advice = "Give each job a folder of its own"
    if os.environ.get("WORLD_SIZE", "1") != "1":
        advice += ", and let the ranks of one job call init_process_group first"
    return OSError(errno.EBUSY, f"Another job{who} is using this checkpoint folder. {advice}", folder)


class _FileLock:
    """A folder that cannot be locked is used without a lock. It can still be read, and a save reports any fault."""

    def __init__(self, folder: str) -> None:
        self._path = os.path.join(folder, NAME)
        self._fd: int | None = None
        self._is_bucket = file_system_of(folder).is_bucket
        self.held = False
        try:
            self.held = self._acquire()
        except OSError as error:
            debug("%s cannot be locked: %s", folder, error)
            self.release()
            return
        if not self.held:
            self.close()
            raise _busy(folder, _read_holder(self._path))
        assert self._fd is not None
        if not self._is_bucket:
            with suppress(OSError):
                syscalls.ftruncate(self._fd, 0)
                syscalls.write(self._fd, json.dumps(_this_job()).encode())

    def _acquire(self) -> bool:
        while True:
            if self._is_bucket and not os.path.exists(self._path):
                # There, no second job could open a file that is still being written.
                with suppress(FileExistsError), open(self._path, "xb") as file:
                    file.write(b"{}")
            self._fd = syscalls.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
            _file_locks.add(self)
            if not claim(self._fd):
                return False
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(self._fd), os.stat(self._path)):
                    return True
            self.close()  # Its last holder removed it between the open and the lock.

    def confirm(self) -> None:
        """The kernel gives a held lock to no one else."""

    def release(self) -> None:
        if self._fd is not None:
            if sys.platform == "win32":  # It deletes no open file, and so none that the next job has just locked.
                self.close()
            with suppress(OSError):
                syscalls.unlink(self._path)
            self.close()

    def close(self) -> None:
        _file_locks.discard(self)
        fd, self._fd = self._fd, None
        if fd is not None:
            with suppress(OSError):
                syscalls.close(fd)


_file_locks: set[_FileLock] = set()


def _close_in_child() -> None:
    """A DataLoader worker outlives a killed parent by seconds, and must not hold the folder against its restart."""
    for lock in list(_file_locks):
        lock.close()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_close_in_child)


class _Lease:
    """Two jobs that start in the same instant may both get this far. `confirm` then stops all but the last."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._url = locations.join(folder, NAME)
        self._holder = _this_job()
        self._released = threading.Event()
        self._wait_until_free()
        self.held = False
        with suppress(PermissionError):  # Keys that may only read.
            self._write()
            self.held = True
        self._renewer = threading.Thread(target=self._renew, name="torchward-lease", daemon=True)
        self._renewer.start()

    def _wait_until_free(self) -> None:
        """Watch whether the lease changes rather than how old it is, so that no two clocks have to agree."""
        holder = _read_holder(self._url)
        if holder is None or _is_dead(holder):
            return
        for _ in range(_POLLS_PER_LEASE):
            time.sleep(LEASE_SECONDS / _POLLS_PER_LEASE)
            if (now := _read_holder(self._url)) is None:
                return
            if now != holder:
                raise _busy(self._folder, now)

    def _write(self) -> None:
        with remote.upload(self._url) as file:
            file.write(json.dumps({**self._holder, "renewed": time.time()}).encode())

    def _renew(self) -> None:
        while not self._released.wait(RENEW_SECONDS):
            with suppress(OSError):
                self.confirm()
                self._write()

    def confirm(self) -> None:
        holder = _read_holder(self._url)
        if holder and holder.get("job") != self._holder["job"]:
            raise _busy(self._folder, holder)

    def release(self) -> None:
        if os.getpid() == self._holder["pid"]:
            self._released.set()
            self._renewer.join()
            with suppress(OSError):
                self.confirm()
                remote.remove_file(self._url)


def _is_dead(holder: dict[str, Any]) -> bool:
    """Whether the holder was on this machine and has died, which lets a local restart skip the wait."""
    here = _pid_namespace()
    return here is not None and holder.get("pids") == here and not os.path.exists(f"/proc/{holder.get('pid')}")
