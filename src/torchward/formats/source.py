"""Reading a file by position, in bounded memory: small reads share cached blocks, and large ones share threads."""

import copy
import functools
import io
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import BinaryIO

from torchward.formats.zip.crc import crc32, crc32_combine

_LOCAL_BLOCK = 64 << 10
_REMOTE_BLOCK = 8 << 20  # Each is a request.
_CACHED_BLOCKS = 4
_CHUNK = 256 << 10  # Still in the processor's cache when its checksum is taken.
_BYTES_PER_TASK = 16 << 20
_MAX_THREADS = 8

Span = tuple[int, int]
"""An offset and a length."""


class Meter:
    """Counts the bytes that are read, and tells `report` of them and of the total."""

    def __init__(self, report: Callable[[int, int | None], None] | None = None, total: int | None = None) -> None:
        self.done = 0
        self._report = report
        self._total = total

    def advance(self, count: int) -> None:
        self.done += count
        if self._report is not None:
            self._report(self.done if self._total is None else min(self.done, self._total), self._total)


class Source:
    """A seekable file, or a part of one. `meter` is advanced on the caller's thread."""

    def __init__(self, file: BinaryIO, meter: Meter | None = None) -> None:
        self.size = file.seek(0, os.SEEK_END)
        self._start = 0
        self._advance = advance = (meter or Meter()).advance
        self._fd = _descriptor(file)
        self._block_size = block_size = _REMOTE_BLOCK if self._fd is None else _LOCAL_BLOCK

        @functools.lru_cache(_CACHED_BLOCKS)
        def block(index: int) -> bytes:
            file.seek(index * block_size)
            data = file.read(block_size)
            advance(len(data))
            return data

        self._block = block

    def part(self, offset: int, size: int) -> "Source":
        part = copy.copy(self)
        part._start, part.size = self._start + offset, max(0, min(size, self.size - offset))
        return part

    def read(self, offset: int, length: int) -> bytes:
        """Fewer than `length` bytes only where the file ends."""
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
        """Each place from `offset` on where `pattern` starts."""
        tail = b""
        for chunk in self.chunks(offset, self.size):
            data, at = tail + chunk, -1
            while (at := data.find(pattern, at + 1)) >= 0:
                yield offset - len(tail) + at
            offset += len(chunk)
            tail = data[1 - len(pattern) :]

    def is_slow(self, length: int) -> bool:
        """Whether so many bytes are better left to `crcs`, with others, than taken by `crc` in passing."""
        return self._fd is not None and length > 2 * _LOCAL_BLOCK

    def crc(self, offset: int, length: int) -> int:
        if length <= _LOCAL_BLOCK:
            return crc32(self.read(offset, length))
        return functools.reduce(lambda crc, chunk: crc32(chunk, crc), self.chunks(offset, length), 0)

    def crcs(self, spans: Sequence[Span]) -> list[int]:
        """The CRC-32 of each span of a local file."""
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
        """Plain threads, since importing `concurrent.futures` takes as long as checking 100 MB."""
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
        with suppress(RuntimeError):  # At a limit on threads, fewer will do.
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


def _crc_at(fd: int, offset: int, length: int, buffer: memoryview) -> int:
    """Not through mmap, which is faster, but dies of SIGBUS if a job overwrites the file meanwhile."""
    crc, end = 0, offset + length
    while offset < end and (count := os.preadv(fd, [buffer[: end - offset]], offset)):
        crc = crc32(buffer[:count], crc)
        offset += count
    return crc


def _descriptor(file: BinaryIO) -> int | None:
    """Not just any `fileno`: that of a `GzipFile` leads to the compressed bytes."""
    is_plain = type(getattr(file, "raw", file)) is io.FileIO
    return file.fileno() if is_plain and hasattr(os, "preadv") else None
