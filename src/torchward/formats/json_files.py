"""Read JSON that may be cut, corrupt or huge, and check the paths that it names."""

import json
import ntpath
from typing import Any

from torchward.formats.errors import CannotJudge, Corrupt
from torchward.formats.source import Source

MAX_JSON_BYTES = 64 << 20
MAX_JSON_VALUES = 3_000_000  # A tensor in a safetensors header takes about nine.


def read_json(source: Source) -> Any:
    """Parse all of `source` as JSON. Raises `Corrupt` or `CannotJudge`."""
    if source.size > MAX_JSON_BYTES:
        raise CannotJudge(f"has {source.size:,} bytes of JSON, past the limit of {MAX_JSON_BYTES >> 20} MiB")
    text = source.read(0, source.size)
    if sum(map(text.count, (b",", b"[", b"{"))) > MAX_JSON_VALUES:
        raise CannotJudge(f"has JSON past the limit of {MAX_JSON_VALUES:,} values")
    try:
        return json.loads(text)
    except RecursionError:
        raise CannotJudge("has JSON nested past Python's recursion limit") from None
    except ValueError as error:
        where = f", at character {error.pos:,}" if isinstance(error, json.JSONDecodeError) else ""
        raise Corrupt(f"has broken JSON{where}") from None


def read_names(source: Source) -> list[str]:
    """Parse a JSON list of strings. Raises `Corrupt` or `CannotJudge`."""
    names = read_json(source)
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise Corrupt("has a broken list of its lost tensors")
    return names


def is_inside(relative: str) -> bool:
    """Whether a path from an index stays in the index's folder, on any system."""
    parts = relative.replace("\\", "/").split("/")
    return bool(parts[0]) and ".." not in parts and relative.isprintable() and not ntpath.splitdrive(relative)[0]
