"""Locks that show that a file's writer is alive. They end with its descriptor, and never block a read or a write."""

import errno
import os
import struct
import sys

from torchward.host.disks.file_systems import file_system_of

# On Windows and SMB a lock is mandatory: another descriptor can neither read nor write the bytes that it covers. There
# it covers one byte that no file reaches. FUSE may be passing a lock on to SMB.
_FAR_BYTE = 1 << 62


def claim(fd: int, *, shared: bool = False) -> bool:
    """Lock a file until it is closed or this process dies. Return False if another descriptor holds the lock.

    A descriptor that is open only for reading can take the `shared` lock, to find out whether the file is claimed.

    Raises:
        OSError: The file system has no locks.
    """
    try:
        _lock(fd, shared)
    except BlockingIOError:
        return False
    return True


if sys.platform == "win32":
    import ctypes
    import msvcrt

    _FAIL_IMMEDIATELY, _EXCLUSIVE, _LOCK_VIOLATION = 1, 2, 33

    def _lock(fd: int, shared: bool) -> None:
        overlapped = ctypes.create_string_buffer(struct.pack("PPqP", 0, 0, _FAR_BYTE, 0))
        handle, flags = ctypes.c_void_p(msvcrt.get_osfhandle(fd)), _FAIL_IMMEDIATELY | (0 if shared else _EXCLUSIVE)
        if not ctypes.WinDLL("kernel32", use_last_error=True).LockFileEx(handle, flags, 0, 1, 0, overlapped):
            if (code := ctypes.get_last_error()) == _LOCK_VIOLATION:
                raise BlockingIOError(errno.EAGAIN, os.strerror(errno.EAGAIN))
            raise ctypes.WinError(code)

else:
    import fcntl

    _F_OFD_SETLK = 37  # Some builds of Python lack the name.

    def _lock(fd: int, shared: bool) -> None:
        if not ((system := file_system_of(fd)).is_smb or system.is_bucket):
            fcntl.flock(fd, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
            return
        request = struct.pack("hhqqi4x", fcntl.F_RDLCK if shared else fcntl.F_WRLCK, os.SEEK_SET, _FAR_BYTE, 1, 0)
        try:
            fcntl.fcntl(fd, _F_OFD_SETLK, request)
        except PermissionError:  # This is how an SMB server says that the lock is taken.
            raise BlockingIOError(errno.EAGAIN, os.strerror(errno.EAGAIN)) from None
