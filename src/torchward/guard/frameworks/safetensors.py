"""safetensors. Tested on 0.6 and 0.8. Up to 0.7 it writes over the old file; since then it renames, but never syncs."""

import functools
import os
import shutil
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from torchward.guard.safety import Unsupported, contained
from torchward.host.packages import release

if TYPE_CHECKING:
    from torchward.storage.commit import TempFile

_WRITER = "safetensors' files"
_FIRST_TO_RENAME = (0, 8)
_HEADER_BYTES_A_TENSOR = 60  # Beside its name: dtype, shape and offsets.


def install(module: Any) -> None:
    """`save_file` is imported by name all over, but it looks `serialize_file` up each time."""
    if sys.platform == "win32":
        raise Unsupported("that needs a file to be replaced while it is open, which Windows refuses")
    stock = module.serialize_file

    @functools.wraps(stock)
    def serialize_file(tensor_dict: Any, filename: Any, *args: Any, **options: Any) -> Any:
        def save_to(destination: object) -> Any:
            return stock(tensor_dict, destination, *args, **options)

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

    def write(draft: "TempFile") -> None:
        if renames:
            _replace_draft(draft, write_at)
        else:
            write_at(draft.path)

    save = LibrarySave(
        _WRITER,
        FileContent(write, measure=lambda: _size_of(tensors), replaces_links=renames, renames=renames),
        lambda: save_to(filename),
        lambda error: package.SafetensorError(f"Error while serializing: I/O error: {error}"),
    )
    return functools.partial(save_guarded, path, save)


def _replace_draft(draft: "TempFile", write_at: Callable[[str], None]) -> None:
    """A kill leaves the library's `.tmp*` file, which nothing shows to be ours, so it gets a folder of our own."""
    from torchward.storage import tempfiles

    _sweep(draft.target.folder)
    os.mkdir(private := f"{draft.path}~")
    try:
        write_at(path := os.path.join(private, "draft"))
        with open(path, "r+b", buffering=0) as file:
            with suppress(OSError):
                tempfiles.claim(file.fileno())
            os.replace(path, draft.path)
            os.dup2(file.fileno(), draft.fd, inheritable=False)  # This is now the file to sync.
    finally:
        shutil.rmtree(private, ignore_errors=True)


@functools.lru_cache(maxsize=1024)
def _sweep(folder: str) -> None:
    """Once in a process: delete the private folders whose drafts have been swept."""
    from torchward.storage import tempfiles

    with suppress(OSError):
        for name in os.listdir(folder):
            draft = os.path.join(folder, name[:-1])
            if name.endswith("~") and tempfiles.is_temporary(name[:-1]) and not os.path.lexists(draft):
                shutil.rmtree(f"{draft}~", ignore_errors=True)


def _size_of(tensors: Mapping[str, Any]) -> int:
    def data_bytes(tensor: Any) -> int:
        if not isinstance(tensor, dict):
            return int(tensor.data_len)
        return len(tensor["data"]) if "data" in tensor else int(tensor["data_len"])

    return sum(len(name) + _HEADER_BYTES_A_TENSOR + data_bytes(tensor) for name, tensor in tensors.items())
