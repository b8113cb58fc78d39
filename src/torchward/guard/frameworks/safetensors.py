"""safetensors' `save_file`. Tested on 0.6 and 0.8.

Without the guard, 0.7 and older overwrite the old file, and 0.8 renames a new file into place but never syncs it.
"""

import functools
import os
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from torchward.guard.safety import Unsupported, contained
from torchward.host.packages import release

if TYPE_CHECKING:
    from torchward.storage.files.commit import TempFile

_WRITER = "safetensors' files"
_FIRST_TO_RENAME = (0, 8)
_HEADER_BYTES_PER_TENSOR = 60  # Besides its name: dtype, shape and offsets.


def install(module: Any) -> None:
    """Wrap `serialize_file`, since other modules have already imported `save_file` by name."""
    if sys.platform == "win32":
        raise Unsupported("that needs a file to be replaced while it is open, which Windows refuses")
    original = module.serialize_file

    @functools.wraps(original)
    def serialize_file(tensor_dict: Any, filename: Any, *args: Any, **options: Any) -> Any:
        def save_to(destination: object) -> Any:
            return original(tensor_dict, destination, *args, **options)

        guarded = None
        with contained(_WRITER):
            guarded = _prepare(save_to, tensor_dict, filename)
        return save_to(filename) if guarded is None else guarded()

    module.serialize_file = serialize_file


def _prepare(save_to: Callable[[object], object], tensors: Any, filename: object) -> Callable[[], None] | None:
    from torchward.guard.saves.faults import errno_under
    from torchward.guard.saves.files import LibrarySave, save_guarded
    from torchward.storage.failure import JobError, WriteError
    from torchward.storage.save import FileContent

    if not isinstance(filename, str | os.PathLike) or not isinstance(path := os.fspath(filename), str):
        return None
    package = sys.modules["safetensors"]
    renames = release(package.__version__) >= _FIRST_TO_RENAME

    def write_at(destination: str) -> None:
        try:
            save_to(destination)
        except Exception as error:
            code = errno_under(error)
            raise (JobError(error) if code is None else WriteError(code, error)) from None

    def write(temp: "TempFile") -> None:
        if renames:
            _write_and_rename(temp, write_at)
        else:
            write_at(temp.path)

    save = LibrarySave(
        _WRITER,
        FileContent(write, measure=lambda: _size_of(tensors), replaces_links=renames, renames=renames),
        lambda: save_to(filename),
        lambda error: package.SafetensorError(f"Error while serializing: I/O error: {error}"),
    )
    return functools.partial(save_guarded, path, save)


def _write_and_rename(temp: "TempFile", write_at: Callable[[str], None]) -> None:
    """A kill leaves the library's own `.tmp*` file, which cannot be recognised later, so give it a private folder."""
    from torchward.storage import syscalls, tempfiles

    _sweep_once(temp.folder)
    syscalls.mkdir(private := f"{temp.path}~")
    try:
        write_at(path := os.path.join(private, "new"))
        with open(path, "r+b", buffering=0) as file:
            with suppress(OSError):
                tempfiles.claim(file.fileno())
            syscalls.replace(path, temp.path)
            os.dup2(file.fileno(), temp.fd, inheritable=False)  # This is now the file to sync.
    finally:
        syscalls.rmtree(private, True)


@functools.lru_cache(maxsize=1024)
def _sweep_once(folder: str) -> None:
    from torchward.storage.folders import sweep_temporary

    sweep_temporary(folder)


def _size_of(tensors: Mapping[str, Any]) -> int:
    def data_bytes(tensor: Any) -> int:
        if not isinstance(tensor, dict):
            return int(tensor.data_len)
        return len(tensor["data"]) if "data" in tensor else int(tensor["data_len"])

    return sum(len(name) + _HEADER_BYTES_PER_TENSOR + data_bytes(tensor) for name, tensor in tensors.items())
