"""What a mounted bucket allows. Mountpoint for S3 has no rename, and by default no overwrite or delete either."""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from torchward.findings.debug import debug
from torchward.host.file_systems import file_system_of
from torchward.host.mounts import nearest_existing
from torchward.storage import syscalls, tempfiles

PROBE_NAME = ".torchward-probe"

_lacks_rename: dict[int, bool] = {}


class Rights(NamedTuple):
    overwrite: bool
    delete: bool


def lacks_rename(folder: str) -> bool:
    """Whether `folder` is in a bucket where a temporary file would be a second upload, which may stay for ever.

    This is tried with an empty folder, which reaches no bucket and can always be removed.
    """
    if not file_system_of(folder).is_bucket:
        return False
    with suppress(OSError):
        if (device := os.stat(folder := nearest_existing(folder)).st_dev) not in _lacks_rename:
            syscalls.mkdir(probe := tempfiles.temporary_path(folder))
            try:
                syscalls.rename(probe, renamed := tempfiles.temporary_path(folder))
                probe, _lacks_rename[device] = renamed, False
            except OSError as error:
                debug("%s cannot rename: %s", folder, error)
                if error.errno in syscalls.REFUSED:
                    _lacks_rename[device] = True
            finally:
                syscalls.rmdir(probe)
        return _lacks_rename.get(device, False)
    return False


def rights_in(folder: str) -> Rights:
    """Try to overwrite and to delete a small file. It has a fixed name, so that no more than one can be left behind.

    Raises:
        OSError: No file can be created.
    """
    path, refused = os.path.join(folder, PROBE_NAME), set()

    def write() -> None:
        fd = syscalls.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
        try:
            syscalls.write(fd, b"torchward tried whether files can be overwritten and deleted here.\n")
        finally:
            syscalls.close(fd)

    if not os.path.exists(path):
        write()
    for right, attempt in (("overwrite", write), ("delete", lambda: syscalls.unlink(path))):
        try:
            attempt()
        except PermissionError:
            refused.add(right)
    return Rights("overwrite" not in refused, "delete" not in refused)


def can_write(path: str) -> bool:
    """Whether the mount lets `path` be written, as far as that depends on whether the file exists."""
    folder = os.path.dirname(path)
    return not (os.path.exists(path) and lacks_rename(folder)) or rights_in(folder).overwrite


def remove_empty_folder(path: str) -> None:
    with suppress(FileNotFoundError, PermissionError):  # A mere prefix goes by itself, with its last object.
        syscalls.rmdir(path)


def latest_version(path: str) -> str:
    """Return the file that holds what `write_version` last wrote for `path`."""
    return _version(path, _count_versions(path))


def write_version(path: str, write: Callable[[str], object]) -> None:
    """Call `write` for a small file of torchward's own, or for `NAME.1`, `NAME.2`... where none can be overwritten."""
    count = _count_versions(path)
    try:
        write(_version(path, count))
    except PermissionError:
        if not (os.path.exists(path) and lacks_rename(os.path.dirname(path))):
            raise
        write(_version(path, count + 1))


def _version(path: str, number: int) -> str:
    return f"{path}.{number}" if number else path


def _count_versions(path: str) -> int:
    count = 0
    while os.path.exists(_version(path, count + 1)):
        count += 1
    return count
