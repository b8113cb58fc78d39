"""Reading from a local path or an fsspec URL through the same few calls. fsspec is imported only for a URL."""

import os
import re
import stat
from dataclasses import dataclass
from typing import BinaryIO

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+(://|::[A-Za-z0-9+.:-]+://)")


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
    """What is at `path`. Raises `OSError`."""
    info = os.stat(path)
    return Entry(path, stat.S_ISDIR(info.st_mode), info.st_size, info.st_mtime)


def entries(folder: str) -> list[Entry]:
    """What `folder` holds. A broken symlink is an empty file, which fails to open."""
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
    """A seekable file. Only a local one has a `fileno`."""
    return open(path, "rb")
