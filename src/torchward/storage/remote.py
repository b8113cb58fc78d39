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

# An object appears there only when its upload is completed, and no folder has to be made for it.
_OBJECT_STORES = frozenset({"s3", "gs", "gcs", "abfs", "az"})
_BY_HTTP_STATUS = {401: errno.EACCES, 403: errno.EACCES, 404: errno.ENOENT, 429: errno.EAGAIN, 503: errno.EAGAIN}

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
        code = next((code for kind, code in _ERRNOS.items() if isinstance(error, kind)), None) or _errno_of_reply(error)
        message = os.strerror(code) if code == errno.ENOENT else str(error) or type(error).__name__
        raise OSError(code, message, url) from error


def _errno_of_reply(error: Exception) -> int:
    """Google's clients give the HTTP status as `code`, and Azure's as `status_code`. gcsfs gives a 403 only as text."""
    if str(error).startswith("Forbidden: "):
        return errno.EACCES
    status = getattr(error, "status_code", None) or getattr(error, "code", None)
    return _BY_HTTP_STATUS.get(status, errno.EIO) if isinstance(status, int) else errno.EIO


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
        file, temp_path = _begin_upload(system, path)
    try:
        yield cast(BinaryIO, _Upload(url, file))
        with as_os_error(url):
            file.close()
            if temp_path != path:
                _move(system, temp_path, path)
    except BaseException:
        with suppress(Exception):
            if temp_path == path:
                _discard(file)
            else:
                with suppress(Exception):
                    file.close()
                system.rm_file(temp_path)
        raise


def _begin_upload(system: Any, path: str) -> tuple[Any, str]:
    """Open `path` itself where an upload can be aborted, and a temporary name elsewhere. Return the file and its path.

    On Google's zonal buckets, an upload replaces the old object at its first byte. An overwrite needs the right to
    delete anyway, so on any of Google's buckets it goes by a move, whatever new kinds of bucket there may be.
    """
    is_google = "gs" in _protocols(system)
    if _is_object_store(system) and not is_google:
        return system.open(path, "wb"), path
    file = system.open(temp_path := tempfiles.temporary_path(path.rpartition("/")[0]).replace(os.sep, "/"), "wb")
    if is_google and type(file).__name__ == "GCSFile":  # Not zonal, and it has sent nothing yet.
        _discard(file)
        own_path = temp_path if system.exists(path) else path
        return system.open(own_path, "wb"), own_path
    return file, temp_path


def _discard(file: Any) -> None:
    file.closed = True  # Else fsspec's finalizer would publish what was written so far.
    file.discard()


def _move(system: Any, source: str, path: str) -> None:
    """`mv_file` takes no pattern, and on Google's store it is a rename, which zonal buckets have in place of a copy."""
    getattr(system, "mv_file", system.mv)(source, path)


def make_folder(url: str) -> None:
    with connect(url) as (system, path):
        if not _is_object_store(system):  # There it would create the bucket, a mistyped one too.
            system.makedirs(path, exist_ok=True)


def remove_file(url: str) -> None:
    with connect(url) as (system, path):
        system.rm_file(path)


def remove_empty_folder(url: str) -> None:
    """A prefix goes with its last object, but a bucket with a hierarchical namespace has real folders."""
    with connect(url) as (system, path):
        if not _is_object_store(system):
            system.rmdir(path)
            return
        for remove in (system.rmdir, system.rm_file):  # gcsfs removes one with the first, and adlfs with the second.
            system.invalidate_cache()
            with suppress(OSError):
                if system.exists(path):
                    remove(path)


def move_file(source: str, destination: str) -> None:
    """Move within one store, without downloading."""
    with connect(destination) as (_, destination_path), connect(source) as (system, path):
        _move(system, path, destination_path)
