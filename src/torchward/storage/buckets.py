"""What a mounted bucket allows. Mountpoint for S3 has no rename, and by default no overwrite or delete either."""

import errno
import os
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from torchward.findings.debug import debug
from torchward.host.disks.file_systems import file_system_of
from torchward.host.disks.mounts import nearest_existing
from torchward.storage import syscalls, tempfiles

PROBE_NAME = ".torchward-probe"

_refused: dict[tuple[object, int], bool] = {}


class Rights(NamedTuple):
    overwrite: bool
    delete: bool


def lacks_rename(folder: str) -> bool:
    """Whether `folder` is in a bucket where a temporary file would be a second upload, which may stay for ever."""
    return _is_refused(_rename_folder, folder)


def can_append(folder: str) -> bool:
    """Whether a file in `folder` can be written through a second descriptor. rclone needs its cache for that."""
    return not (lacks_rename(folder) or _is_refused(_append, folder))


def _is_refused(attempt: Callable[[str], bool], folder: str) -> bool:
    """Make an attempt once for each mounted bucket. One that cannot even begin says nothing."""
    if not file_system_of(folder).is_bucket:
        return False
    try:
        if (key := (attempt, os.stat(folder := nearest_existing(folder)).st_dev)) not in _refused:
            _refused[key] = not attempt(tempfiles.temporary_path(folder))
        return _refused[key]
    except OSError as error:
        debug("cannot tell what %s allows: %s", folder, error)
        return False


def _rename_folder(probe: str) -> bool:
    """An empty folder reaches no bucket, and can always be removed."""
    syscalls.mkdir(probe)
    renamed = tempfiles.temporary_path(os.path.dirname(probe))
    try:
        return _is_allowed(syscalls.rename, probe, renamed)
    finally:
        remove_empty_folder(probe if os.path.isdir(probe) else renamed)


def _append(probe: str) -> bool:
    try:
        _write(probe, os.O_EXCL)
        return _is_allowed(_write, probe, os.O_APPEND)
    finally:
        with suppress(OSError):
            syscalls.unlink(probe)


def _is_allowed(call: Callable[..., object], *arguments: object) -> bool:
    try:
        call(*arguments)
    except OSError as error:
        if error.errno not in syscalls.REFUSED:
            raise
        return False
    return True


def rights_in(folder: str) -> Rights:
    """Try to overwrite and to delete a small file. It has a fixed name, so that no more than one can be left behind.

    Raises:
        OSError: No file can be created.
    """
    if not os.path.exists(path := os.path.join(folder, PROBE_NAME)):
        _write(path, os.O_TRUNC)
    return Rights(_is_allowed(_write, path, os.O_TRUNC), _is_allowed(syscalls.unlink, path))


def can_write(path: str) -> bool:
    """Whether the mount lets `path` be written, as far as that depends on whether the file exists."""
    folder = os.path.dirname(path)
    return not (os.path.exists(path) and lacks_rename(folder)) or rights_in(folder).overwrite


def _write(path: str, flag: int) -> None:
    fd = syscalls.open(path, os.O_WRONLY | os.O_CREAT | flag, 0o666)
    try:
        syscalls.write(fd, b"torchward tried what this mount allows.\n")
    finally:
        syscalls.close(fd)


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
    except OSError as error:
        if error.errno != errno.EPERM or not (os.path.exists(path) and lacks_rename(os.path.dirname(path))):
            raise
        write(_version(path, count + 1))


def _version(path: str, number: int) -> str:
    return f"{path}.{number}" if number else path


def _count_versions(path: str) -> int:
    count = 0
    while os.path.exists(_version(path, count + 1)):
        count += 1
    return count
