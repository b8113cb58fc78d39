"""Verify a file from `pickle.dump` or `joblib.dump`, compressed or not."""

import io
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from torchward.formats.discovery.names import has_general_suffix
from torchward.formats.errors import CannotJudge, Corrupt, Truncated
from torchward.formats.files.contents import Inventory
from torchward.formats.files.identify import HEAD_BYTES, compression_of, identify
from torchward.formats.files.loading_advice import wrong_loader
from torchward.formats.pickle.objects import is_joblib_array_class
from torchward.formats.pickle.reader import MAX_OPCODES, read_pickle
from torchward.formats.result import CheckResult, Format, Verified, unknown
from torchward.formats.source import Source
from torchward.formats.zip.records import MAX_INFLATED_IN_MEMORY, require_sane_inflation

MAX_PICKLES = 10_000  # In one file.

_MAX_OPCODES_QUICK = 1_000_000
_CHUNK = 1 << 20
_TORCH_SUFFIXES = (".pt", ".pth", ".ckpt")


def verify_pickle(source: Source, path: str, inventory: Inventory) -> CheckResult:
    try:
        return _verify(source, path, inventory)
    except Corrupt:
        # Raw numbers start with the same two bytes by chance, so under any other name this is no proof of damage.
        if has_general_suffix(path) or path.endswith(_TORCH_SUFFIXES):
            raise
        return unknown(path, "is in no format that torchward knows")


def _verify(source: Source, path: str, inventory: Inventory) -> CheckResult:
    compression = compression_of(source.read(0, HEAD_BYTES))
    if compression is None:
        is_joblib = _read_pickles(source, inventory, quick=source.quick)
    elif (start := _decompress(source, compression)) is None:
        return unknown(path, f"is compressed with {compression}, and holds no pickle")
    else:
        try:
            is_joblib = _read_pickles(Source(start), inventory, quick=source.quick)
        except Truncated:
            if start.seek(0, io.SEEK_END) < MAX_INFLATED_IN_MEMORY:
                raise Truncated("holds a pickle that is cut short") from None
            is_joblib = False  # Only the start was kept, and `_decompress` has checked the end.
    format: Format = "joblib" if is_joblib or compression == "zlib" or ".joblib" in path else "pickle"
    loader = f"{format}.load"
    opener = {None: "open", "xz": "lzma.open"}.get(compression, f"{compression}.open")
    call = f"{loader}({path!r})" if format == "joblib" else f'{loader}({opener}({path!r}, "rb"))'
    is_misnamed = path.endswith((*_TORCH_SUFFIXES, ".bin"))
    findings = (wrong_loader(path, "a plain pickle, not a file from torch.save", call),) if is_misnamed else ()
    what = "a joblib file" if format == "joblib" else "a pickle"
    verified: Verified = "structure" if compression in (None, "lzma") else "contents"
    state = "its checksum matches" if verified == "contents" else "it is complete, and the format has no checksums"
    summary = f"is {what}{f', compressed with {compression}' if compression else ''}: {state}"
    return CheckResult(path, format, "ok", verified, summary, (), loader, findings)


def _read_pickles(source: Source, inventory: Inventory, *, quick: bool) -> bool:
    """Read every pickle in the file, since a script may dump several in a row. Return whether joblib wrote them."""
    max_opcodes = _MAX_OPCODES_QUICK if quick else MAX_OPCODES
    end, is_joblib = 0, False
    for _ in range(MAX_PICKLES):
        try:
            pickle = read_pickle(source, end, on_pairs=inventory.add_pairs, max_opcodes=max_opcodes)
        except Truncated:
            raise Truncated(f"is cut short at byte {source.size:,}, inside its pickle") from None
        if pickle.storages:
            raise CannotJudge("is a pickle that refers to tensors outside itself")
        end, is_joblib = pickle.end, is_joblib or any(map(is_joblib_array_class, pickle.globals))
        if end == source.size:
            inventory.is_complete = True
            return is_joblib
        if source.read(end, 1) != b"\x80":
            raise CannotJudge(f"is a pickle followed by {source.size - end:,} bytes in another format")
    raise CannotJudge(f"holds more pickles than the limit of {MAX_PICKLES:,}")


def _decompress(source: Source, compression: str) -> io.BytesIO | None:
    """Decompress the whole file, and return as much of its start as fits in memory. None if it holds no pickle."""
    start, size, last = io.BytesIO(), 0, b""
    for chunk in _decompressed_chunks(source, compression):
        if size == 0 and identify(chunk[:HEAD_BYTES]) not in ("pickle", "stub"):
            return None
        if size < MAX_INFLATED_IN_MEMORY:
            start.write(chunk)
        elif source.quick:
            return start
        size, last = size + len(chunk), chunk
        require_sane_inflation(size, source)
    # A pickle ends in a full stop. joblib may write an array just before it, but never after.
    if not last.endswith(b".") and size >= MAX_INFLATED_IN_MEMORY:
        raise Truncated("holds a pickle that is cut short")
    return start


def _decompressed_chunks(source: Source, compression: str) -> Iterator[bytes]:
    new_stream, errors = _decompressor(compression)
    stream = new_stream()
    for data in source.chunks(0, source.size):
        while not stream.eof or data.strip(b"\0"):  # gzip and xz allow padding, and several streams in a row.
            stream = new_stream() if stream.eof else stream
            try:
                chunk = stream.decompress(data, _CHUNK)
            except errors:
                raise Corrupt(f"has broken {compression} data") from None
            data = stream.unused_data if stream.eof else getattr(stream, "unconsumed_tail", b"")
            if chunk:
                yield chunk
            elif not data:
                break
    if not stream.eof:
        raise Truncated(f"is cut short at byte {source.size:,}, inside its {compression} data")


def _decompressor(compression: str) -> tuple[Callable[[], Any], type[Exception]]:
    """Return a factory of decompressors, and the error that they raise."""
    if compression in ("gzip", "zlib"):
        return lambda: zlib.decompressobj(zlib.MAX_WBITS | 32), zlib.error
    try:
        if compression == "bz2":
            import bz2

            return bz2.BZ2Decompressor, OSError
        import lzma
    except ImportError:
        raise CannotJudge(f"is compressed with {compression}, which this Python was built without") from None
    return lzma.LZMADecompressor, lzma.LZMAError
