"""Reading from a local path or an fsspec URL through the same few calls. fsspec is imported only for a URL."""

import errno
import os
import re
import stat
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, BinaryIO, TypeVar

T = TypeVar("T")

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+(://|::[A-Za-z0-9+.:-]+://)")
_TIME_KEYS = ("LastModified", "mtime", "last_modified", "created")  # Of s3fs; gcsfs and most others; adlfs; memory.
_READINGS = 3


@dataclass(frozen=True)
class Entry:
    """A file or folder. Symlinks are followed."""

    path: str
    is_folder: bool
    size: int
    modified: float

    @property
    def name(self) -> str:
        return os.path.basename(self.path.rstrip("/" + os.sep))


def is_url(path: str) -> bool:
    return _URL.match(path) is not None


def join(folder: str, name: str) -> str:
    return f"{folder.rstrip('/')}/{name}" if is_url(folder) else os.path.join(folder, name)


def entry(path: str) -> Entry:
    """Describe what is at `path`. Raises `OSError`."""
    if is_url(path):
        from torchward.storage import remote

        with remote.connect(path) as (system, inner):
            return _remote_entry(path, system.info(inner))
    info = os.stat(path)
    return Entry(path, stat.S_ISDIR(info.st_mode), info.st_size, info.st_mtime)


def entries(folder: str) -> list[Entry]:
    """List `folder`. A broken symlink is an empty file, which fails to open."""
    if is_url(folder):
        return _remote_entries(folder)
    found = []
    for name in os.listdir(folder):
        path = join(folder, name)
        try:
            found.append(entry(path))
        except OSError:
            if os.path.islink(path):
                found.append(Entry(path, False, 0, os.lstat(path).st_mtime))
    return found


def open_read(path: str) -> BinaryIO:
    """Open a seekable file for reading. Only a local one has a `fileno`."""
    if is_url(path):
        from torchward.storage import remote

        return remote.download(path)
    return open(path, "rb")


def again_if_replaced(read: Callable[[], T]) -> T:
    """Call `read` again if its file is replaced meanwhile. Object stores and NFS keep no old version for readers."""
    for _ in range(_READINGS - 1):
        try:
            return read()
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
    return read()


def _remote_entries(folder: str) -> list[Entry]:
    from torchward.storage import remote

    with remote.connect(folder) as (system, inner):
        listed = [(info["name"].rstrip("/"), info) for info in system.ls(inner, detail=True)]
        # A file lists as itself, and so does the empty object by which a store's console marks a folder.
        inside = [(name, info) for name, info in listed if name != inner.rstrip("/")]
        if listed and not inside and system.isfile(inner):
            raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR))
        return [_remote_entry(join(folder, name.rpartition("/")[2]), info) for name, info in inside]


def _remote_entry(url: str, info: Mapping[str, Any]) -> Entry:
    """A prefix has no time of its own, so a folder's is 0."""
    time = next((info[key] for key in _TIME_KEYS if isinstance(info.get(key), datetime | float | int)), 0)
    modified = time.timestamp() if isinstance(time, datetime) else float(time)
    return Entry(url, info["type"] == "directory", info.get("size") or 0, modified)
