"""Checking a file once `torch.load` has failed on it. A load that works costs nothing, and is not wrapped at all."""

import io
import os
import re
from typing import Any

from torchward.findings import root_cause
from torchward.guard.messages import explain
from torchward.guard.safety import contained, is_interruption
from torchward.record import channel

# These say all there is to say, and jobs catch them and try again, which must not cost a reading of the whole file.
_NOT_DAMAGE = re.compile(
    "Unsupported global|was not an allowed global|Attempting to deserialize|out of memory|allocate"
)


def install(serialization: Any) -> None:
    """`torch.load` does all of its work inside a `with` on one of these."""
    for opener in (serialization._open_file, serialization._open_buffer_reader):
        opener.__exit__ = _checking(opener.__exit__)


def _checking(stock: Any) -> Any:
    def exit_and_check(self: Any, kind: object, error: BaseException | None, traceback: object) -> Any:
        if isinstance(error, Exception):
            with contained("the check of a file that fails to load"):
                if (path := _path_of(self.file_like)) is not None:
                    _check(path, error)
        return stock(self, kind, error, traceback)

    return exit_and_check


def _path_of(file: Any) -> str | None:
    """Only of a plain file: `gzip.open` has a name too, but what it gives is not what is on the disk."""
    if type(file).__name__ == "LocalFileOpener":  # fsspec's, by which Lightning loads.
        file = file.f
    if not isinstance(file, io.BufferedReader | io.FileIO) or not isinstance(file.name, str | os.PathLike):
        return None
    return os.fspath(file.name) if file.readable() and os.path.isfile(file.name) else None


def _check(path: str, error: Exception) -> None:
    if is_interruption(error) or isinstance(error, ImportError | MemoryError) or _NOT_DAMAGE.search(str(error)):
        return
    from torchward.formats import verify

    try:
        result = verify(path)
    except OSError:
        return
    if result.is_bad and (finding := root_cause(result.findings)) is not None:
        explain(error, finding)
        channel.send("finding", finding=finding.to_dict())
