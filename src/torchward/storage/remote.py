"""Object storage, through fsspec. Every failure is an `OSError` with an errno, and no listing is ever cached."""

import errno
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, BinaryIO, cast

from torchward.storage import tempfiles
from torchward.storage.files.commit import commit

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer, WriteableBuffer

READ_AHEAD = 1 << 20
LARGEST_REQUEST = 32 << 20
"""Bounds the copies that one read or write makes, however large a tensor is."""

# An object appears there only when its upload is completed, and folders are mere prefixes.
_OBJECT_STORES = frozenset({"s3", "gs", "gcs", "abfs", "az"})

# s3fs raises these with a message and no errno.
_ERRNOS: dict[type[Exception], int] = {
    FileNotFoundError: errno.ENOENT,
    FileExistsError: errno.EEXIST,
    PermissionError: errno.EACCES,
    IsADirectoryError: errno.EISDIR,
    NotADirectoryError: errno.ENOTDIR,
    TimeoutError: errno.ETIMEDOUT,
}


@contextmanager
def as_os_error(url: str) -> Iterator[None]:
    """Each store's client has exceptions of its own, and callers must not take a dropped connection for damage."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        if type(error).__name__ == "FileExpired":  # s3fs gives it EBUSY, as it does an overloaded store.
            raise OSError(errno.ESTALE, "It was replaced while it was being read", url) from error
        if isinstance(error, OSError) and error.errno:  # EBUSY is kept for a folder that another job holds.
            raise OSError(errno.EAGAIN if error.errno == errno.EBUSY else error.errno, error.strerror, url) from error
        code = next((code for kind, code in _ERRNOS.items() if isinstance(error, kind)), errno.EIO)
        message = os.strerror(code) if code == errno.ENOENT else str(error) or type(error).__name__
        raise OSError(code, message, url) from error


@contextmanager
def connect(url: str) -> Iterator[tuple[Any, str]]:
    """The file system that serves `url`, and the path within it."""
    try:
        from fsspec.core import url_to_fs

        system, path = url_to_fs(url)
    except ImportError as error:
        advice = "URLs need fsspec: pip install fsspec" if error.name == "fsspec" else str(error)
        raise OSError(errno.EPROTONOSUPPORT, advice, url) from error
    except ValueError as error:
        raise OSError(errno.EPROTONOSUPPORT, str(error), url) from error
    with as_os_error(url):
        system.invalidate_cache()  # fsspec shares its instances, and another process may have written since.
        yield system, path


def local_path(url: str) -> str | None:
    """The path that a `file://` URL stands for."""
    with connect(url) as (system, path):
        return path if "file" in _protocols(system) else None


def _protocols(system: Any) -> set[str]:
    return {system.protocol} if isinstance(system.protocol, str) else set(system.protocol)


def _is_object_store(system: Any) -> bool:
    return not _OBJECT_STORES.isdisjoint(_protocols(system))


class _Download(io.RawIOBase):
    """Keeps its own position, since `memory://` hands every reader the same file."""

    def __init__(self, url: str) -> None:
        self.name = url
        self.failure: OSError | None = None
        self._position = 0
        with connect(url) as (system, path):
            if _is_object_store(system):
                self._file = system.open(path, "rb", cache_type="none")
                if self._file.details["type"] == "directory":
                    raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
            else:
                self._file = system.open(path, "rb")
            self._file.seek(0, os.SEEK_END)
            self._size: int = self._file.tell()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}[whence]
        if position < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL), self.name)
        self._position = position
        return position

    def readinto(self, buffer: "WriteableBuffer") -> int:
        view = memoryview(buffer).cast("B")
        wanted = min(len(view), self._size - self._position, LARGEST_REQUEST)
        if wanted <= 0:
            return 0
        try:
            with as_os_error(self.name):
                self._file.seek(self._position)
                if not (data := self._file.read(wanted)):
                    raise OSError(errno.EIO, "The store sent less than the object's size")
        except OSError as error:
            self.failure = error
            raise
        view[: len(data)] = data
        self._position += len(data)
        return len(data)

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self.read(min(LARGEST_REQUEST, max(self._size - self._position, 0))), b""))

    def close(self) -> None:
        with suppress(AttributeError):  # It never opened.
            self._file.close()
        super().close()


class _Reader(io.BufferedReader):
    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """torch's reader swallows a failed read, and then complains of something else."""
        failure = cast(_Download, self.raw).failure
        self.close()
        if failure is not None and isinstance(error, Exception) and error is not failure:
            raise failure


def download(url: str) -> BinaryIO:
    """A seekable file that fetches the ranges that are read."""
    return _Reader(_Download(url), READ_AHEAD)


def download_whole(url: str) -> bytes:
    """A small object in one request, so that it is all of one version however often it is replaced."""
    with connect(url) as (system, path):
        return cast(bytes, system.cat_file(path))


class _Upload(io.RawIOBase):
    """Closing it publishes nothing: only `upload` decides that."""

    def __init__(self, url: str, file: Any) -> None:
        self.name = url
        self._file = file
        self._size = 0

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._size

    def write(self, data: "ReadableBuffer") -> int:
        view = memoryview(data)
        view = view.cast("B") if view.nbytes else memoryview(b"")
        with as_os_error(self.name):
            for start in range(0, len(view), LARGEST_REQUEST):
                self._file.write(view[start : start + LARGEST_REQUEST])
        self._size += len(view)
        return len(view)


@contextmanager
def upload(url: str) -> Iterator[BinaryIO]:
    """Yield a file, for writing from start to end, that takes the place of `url` if the block ends cleanly."""
    if (local := local_path(url)) is not None:
        with commit(local) as temp:
            yield cast(BinaryIO, _Upload(url, temp))
        return
    with connect(url) as (system, path):
        folder = path.rpartition("/")[0]
        temp_path = path if _is_object_store(system) else tempfiles.temporary_path(folder).replace(os.sep, "/")
        file = system.open(temp_path, "wb")
    try:
        yield cast(BinaryIO, _Upload(url, file))
        with as_os_error(url):
            file.close()
            if temp_path != path:
                system.mv(temp_path, path)
    except BaseException:
        with suppress(Exception):
            if temp_path == path:
                file.closed = True  # Else fsspec's finalizer would publish what was written so far.
                file.discard()
            else:
                file.close()
                system.rm_file(temp_path)
        raise


def make_folder(url: str) -> None:
    with connect(url) as (system, path):
        if not _is_object_store(system):  # There it would create the bucket, a mistyped one too.
            system.makedirs(path, exist_ok=True)


def remove_file(url: str) -> None:
    with connect(url) as (system, path):
        system.rm_file(path)


def remove_empty_folder(url: str) -> None:
    with connect(url) as (system, path):
        if not _is_object_store(system):
            system.rmdir(path)


def copy_file(source: str, destination: str) -> None:
    """Copy within one store, without downloading."""
    with connect(destination) as (_, destination_path), connect(source) as (system, path):
        system.cp_file(path, destination_path)
