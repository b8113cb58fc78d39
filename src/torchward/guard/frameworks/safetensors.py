"""safetensors. Tested on 0.6 and 0.8. Up to 0.7 it writes over the old file; since then it renames, but never syncs."""

import functools
import os
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from torchward.guard.safety import Unsupported, contained
from torchward.host.packages import release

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
    from torchward.guard.saves.faults import Fault, NotOurs, errno_under
    from torchward.guard.saves.files import Content, save_file
    from torchward.storage import strays
    from torchward.storage.commit import Draft

    if not isinstance(filename, str | os.PathLike) or not isinstance(path := os.fspath(filename), str):
        return None
    package = sys.modules["safetensors"]
    renames = release(package.__version__) >= _FIRST_TO_RENAME

    def write(draft: Draft) -> None:
        try:
            save_to(draft.path)
        except Exception as error:
            code = errno_under(error)
            raise (NotOurs(error) if code is None else Fault(code, error)) from None
        if renames:  # The draft's name is now another file's, and that is the one to sync.
            with open(draft.path, "r+b", buffering=0) as file:
                os.dup2(file.fileno(), draft.fd, inheritable=False)
            with suppress(OSError):
                strays.claim(draft.fd)

    content = Content(
        _WRITER,
        write,
        lambda: save_to(filename),
        measure=lambda: _size_of(tensors),
        as_raised=lambda error: package.SafetensorError(f"Error while serializing: I/O error: {error}"),
        replaces_links=renames,
        renames_onto_draft=renames,
    )
    return functools.partial(save_file, path, content)


def _size_of(tensors: Mapping[str, Any]) -> int:
    def data_bytes(tensor: Any) -> int:
        if not isinstance(tensor, dict):
            return int(tensor.data_len)
        return len(tensor["data"]) if "data" in tensor else int(tensor["data_len"])

    return sum(len(name) + _HEADER_BYTES_A_TENSOR + data_bytes(tensor) for name, tensor in tensors.items())
