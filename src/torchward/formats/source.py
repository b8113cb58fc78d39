"""Read a file by position, in bounded memory. Small reads share cached blocks, and large ones use threads."""

import copy
import functools
import io
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import BinaryIO

from torchward.formats.zip.crc import crc32, crc32_combine
from torchward.storage import locations

_LOCAL_BLOCK = 64 << 10
_REMOTE_BLOCK = 8 << 20  # Each block is one request.
_CACHED_BLOCKS = 4
_CHUNK = 256 << 10  # Small enough to be in the processor's cache when its checksum is computed.
_BYTES_PER_TASK = 16 << 20
_MAX_THREADS = 8


class ReadPass:
    """One pass over some files. It counts the bytes that are read, and passes the count and the total to `report`.

    A `quick` pass checks only structure: it skips checksums, and gives up early on a long pickle.
    """

    def __init__(
        self, report: Callable[[int, int | None], None] | None = None, total: int | None = None, *, quick: bool = False
    ) -> None:
        self.quick = quick
        self.done = 0
        self._report = report
        self._total = total

    def advance(self, count: int) -> None:
        self.done += count
        if self._report is not None:
            self._report(self.done if self._total is None else min(self.done, self._total), self._total)


class Source:
    """A seekable file, or a part of one. `read_pass` is advanced on the caller's thread."""

    def __init__(self, file: BinaryIO, read_pass: ReadPass | None = None, *, block_size: int | None = None) -> None:
        self.size = file.seek(0, os.SEEK_END)
        self._start = 0
        read_pass = read_pass or ReadPass()
        self.quick = read_pass.quick
        self._advance = advance = read_pass.advance
        self._fd = _descriptor(file)
        self._block_size = block_size = block_size or (_REMOTE_BLOCK if self._fd is None else _LOCAL_BLOCK)

        @functools.lru_cache(_CACHED_BLOCKS)
        def block(index: int) -> bytes:
            file.seek(index * block_size)
            data = file.read(block_size)
            advance(len(data))
            return data

        self._block = block

    def part(self, offset: int, size: int) -> "Source":
        """Return a view of up to `size` bytes from `offset`, which shares this one's cache."""
        part = copy.copy(self)
        part._start, part.size = self._start + offset, max(0, min(size, self.size - offset))
        return part

    def read(self, offset: int, length: int) -> bytes:
        """Return `length` bytes, or fewer where the file ends."""
        if offset + length <= self.size:
            index, at = divmod(self._start + offset, self._block_size)
            if at + length <= self._block_size:
                return self._block(index)[at : at + length]
        return b"".join(self.chunks(offset, length))

    def chunks(self, offset: int, length: int) -> Iterator[bytes]:
        position, end = self._start + offset, self._start + min(offset + length, self.size)
        while position < end:
            index, at = divmod(position, self._block_size)
            if not (chunk := self._block(index)[at : at + end - position]):
                return
            position += len(chunk)
            yield chunk

    def find(self, pattern: bytes, offset: int) -> Iterator[int]:
        """Yield each position from `offset` on at which `pattern` starts."""
        tail = b""
        for chunk in self.chunks(offset, self.size):
            data, at = tail + chunk, -1
            while (at := data.find(pattern, at + 1)) >= 0:
                yield offset - len(tail) + at
            offset += len(chunk)
            tail = data[1 - len(pattern) :]

    def is_worth_threads(self, length: int) -> bool:
        """Whether a span of this length should go to `crcs`, which uses threads, and not to `crc`."""
        return self._fd is not None and length > 2 * _LOCAL_BLOCK

    def crc(self, offset: int, length: int) -> int:
        if length <= _LOCAL_BLOCK:
            return crc32(self.read(offset, length))
        return functools.reduce(lambda crc, chunk: crc32(chunk, crc), self.chunks(offset, length), 0)

    def crcs(self, spans: Sequence[tuple[int, int]]) -> list[int]:
        """Return the CRC-32 of each span of a local file. A span is an offset and a length."""
        pieces = [
            (number, self._start + offset + at, min(_BYTES_PER_TASK, length - at))
            for number, (offset, length) in enumerate(spans)
            for at in range(0, length, _BYTES_PER_TASK)
        ]
        crcs = [0] * len(spans)
        if pieces and self._fd is not None:
            for (number, _, length), crc in zip(pieces, self._piece_crcs(self._fd, pieces), strict=True):
                crcs[number] = crc32_combine(crcs[number], crc, length)
        return crcs

    def _piece_crcs(self, fd: int, pieces: list[tuple[int, int, int]]) -> list[int]:
        """Use plain threads, because importing `concurrent.futures` takes as long as checking 100 MB."""
        crcs = [0] * len(pieces)
        waiting, finished = deque(enumerate(pieces)), deque[int]()
        errors: list[OSError] = []

        def work(after_each: Callable[[], None] = lambda: None) -> None:
            buffer = memoryview(bytearray(_CHUNK))
            try:
                while True:
                    index, (_, offset, length) = waiting.popleft()
                    crcs[index] = _crc_at(fd, offset, length, buffer)
                    finished.append(length)
                    after_each()
            except IndexError:
                pass
            except OSError as error:
                errors.append(error)
            finally:
                waiting.clear()

        def report() -> None:
            while finished:
                self._advance(finished.pop())

        wanted = min(_MAX_THREADS, os.cpu_count() or 1, sum(length for *_, length in pieces) // _BYTES_PER_TASK)
        threads = []
        with suppress(RuntimeError):  # If no more threads can be started, fewer will do.
            for _ in range(wanted - 1):
                thread = threading.Thread(target=work)
                thread.start()
                threads.append(thread)
        try:
            work(report)
        finally:
            for thread in threads:
                thread.join()
        report()
        if errors:
            raise errors[0]
        return crcs


@contextmanager
def open_source(path: str, read_pass: ReadPass | None = None) -> Iterator[Source]:
    """Open the file at a path or URL. Raises `OSError`."""
    with locations.open_read(path) as file:
        yield Source(file, read_pass)


def _crc_at(fd: int, offset: int, length: int, buffer: memoryview) -> int:
    """Read with `preadv`. mmap is faster, but raises SIGBUS if a job overwrites the file meanwhile."""
    if sys.platform == "win32":
        raise NotImplementedError
    crc, end = 0, offset + length
    while offset < end and (count := os.preadv(fd, [buffer[: end - offset]], offset)):
        crc = crc32(buffer[:count], crc)
        offset += count
    return crc


def _descriptor(file: BinaryIO) -> int | None:
    """Return the descriptor of a plain file only. That of a `GzipFile` would give the compressed bytes."""
    is_plain = type(getattr(file, "raw", file)) is io.FileIO
    return file.fileno() if is_plain and hasattr(os, "preadv") else None
