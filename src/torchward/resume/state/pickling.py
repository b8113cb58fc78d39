"""Pickles of built-in values only, and checksums of whatever pickle can describe."""

import io
import pickle
from collections.abc import Callable, Mapping
from typing import Any

from torchward.formats.zip.crc import crc32


class _BuiltinsUnpickler(pickle.Unpickler):
    def __init__(self, data: bytes, builders: Mapping[str, Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._builders = {"complex": complex, **builders}

    def find_class(self, module: str, name: str) -> Any:
        if name not in self._builders:
            raise pickle.UnpicklingError(f"a snapshot may not name {module}.{name}")
        return self._builders[name]


def load_builtins(data: bytes, builders: Mapping[str, Any] | None = None) -> Any:
    """Load a pickle of numbers, strings and built-in containers. It can import nothing, and call only `builders`."""
    return _BuiltinsUnpickler(data, builders or {}).load()


class _BuiltinsPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if value is complex or type(value) is complex:
            return NotImplemented
        raise pickle.PicklingError(f"{type(value).__qualname__} is not a built-in value")


def dump_builtins(value: object) -> bytes:
    """Pickle what `load_builtins` can load, or raise `PicklingError`."""
    _BuiltinsPickler(file := io.BytesIO(), protocol=5).dump(value)
    return file.getvalue()


class ChecksumPickler(pickle.Pickler):
    """Computes the CRC of a pickle without keeping it. `reduce` works like `Pickler.reducer_override`."""

    def __init__(self, reduce: Callable[[Any], Any]) -> None:
        self._sink = _ChecksumSink()
        self.reducer_override = reduce  # type: ignore[method-assign]
        super().__init__(self._sink, protocol=5)

    def checksum(self, value: object) -> int | None:
        """Return None if `value` cannot be pickled."""
        try:
            self.dump(value)
        except Exception:  # A class's own `__reduce__` may raise anything.
            return None
        return self._sink.crc


class _ChecksumSink:
    crc = 0

    def write(self, data: Any) -> None:
        self.crc = crc32(data.raw() if isinstance(data, pickle.PickleBuffer) else data, self.crc)
