"""Verify a file from `numpy.save`: a header that gives the dtype and the shape, then the array's bytes."""

import ast
import math
from typing import Any

from torchward.formats.errors import CannotJudge, Corrupt, Truncated
from torchward.formats.files.contents import Inventory
from torchward.formats.files.identify import NPY_MAGIC
from torchward.formats.pickle.objects import numpy_item_size
from torchward.formats.pickle.reader import read_pickle
from torchward.formats.result import CheckResult
from torchward.formats.source import Source

MAX_HEADER_BYTES = 10_000  # numpy's own default limit.
MAX_ARRAYS = 100_000  # In one file.


def verify_npy(source: Source, path: str, inventory: Inventory) -> CheckResult:
    end = 0
    for _ in range(MAX_ARRAYS):  # A script may save several arrays in a row to one file.
        start, length = read_header(source, end)
        try:
            end = read_pickle(source, start, on_pairs=inventory.add_pairs).end if length is None else start + length
        except Truncated:
            raise Truncated(f"is cut short at byte {source.size:,}, inside its pickle") from None
        if end > source.size:
            raise Truncated(f"is cut short at byte {source.size:,} of {end:,}")
        if end == source.size:
            inventory.is_complete = True
            summary = "is a numpy array: it is complete, and the format has no checksums"
            return CheckResult(path, "npy", "ok", "structure", summary, (), "numpy.load")
        if not NPY_MAGIC.startswith(source.read(end, len(NPY_MAGIC))):
            raise CannotJudge(f"is a numpy array followed by {source.size - end:,} bytes in another format")
    raise CannotJudge(f"holds more arrays than the limit of {MAX_ARRAYS:,}")


def read_header(source: Source, offset: int = 0) -> tuple[int, int | None]:
    """Return where the array's bytes start, and their length. An array of objects is a pickle, with no length."""
    prefix = source.read(offset, 12)
    length_end = 10 if prefix[6:7] == b"\x01" else 12
    length = int.from_bytes(prefix[8:length_end], "little")
    if length > MAX_HEADER_BYTES:
        raise CannotJudge(f"has a header past the limit of {MAX_HEADER_BYTES:,} bytes")
    start = offset + length_end + length
    if start > source.size:
        raise Truncated(f"is cut short at byte {source.size:,}, inside its header")
    try:
        # Python 2 wrote a shape as `(3L,)`. No dtype code is lost by dropping the letter.
        header = ast.literal_eval(source.read(offset + length_end, length).decode("latin-1").replace("L", ""))
        return start, _size(header["descr"], header["shape"])
    except (ValueError, TypeError, LookupError, SyntaxError, RecursionError, MemoryError):
        raise Corrupt("has a broken numpy header") from None


def _size(dtype: Any, shape: Any = ()) -> int | None:
    """Return the bytes in an array, or None if it holds objects. A structured dtype is a list of its fields."""
    if not all(type(length) is int and 0 <= length < 1 << 63 for length in shape) or len(shape) > 64:
        raise ValueError
    sizes = [numpy_item_size(dtype)] if isinstance(dtype, str) else [_size(*field[1:]) for field in dtype]
    return None if None in sizes else int(math.prod(shape)) * sum(filter(None, sizes))
