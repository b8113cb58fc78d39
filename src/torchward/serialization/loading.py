"""`torchward.load`: `torch.load`, with every checksum verified."""

import errno
import os
import shutil
import tempfile
from contextlib import suppress
from typing import IO, Any, BinaryIO, cast

from torchward import formats
from torchward.findings import DamagedCheckpoint, printable
from torchward.findings.debug import debug
from torchward.formats.damage import damaged
from torchward.formats.errors import FormatFault
from torchward.serialization import internals, pending
from torchward.serialization.saving import absolute, name_of
from torchward.serialization.verified_reader import unpickle_verified, verify_whole
from torchward.storage.locations import again_if_replaced, is_url, open_read


def load(
    f: str | os.PathLike[str] | IO[bytes],
    map_location: Any = None,
    pickle_module: Any = None,
    *,
    weights_only: bool | None = None,
    mmap: bool | None = None,
    **pickle_load_args: Any,
) -> Any:
    """Load a checkpoint like `torch.load`, and verify its checksums, which torch never does.

    The pickle is verified before it runs, and each tensor before any code sees it. The call first waits for any
    `save_async` to the same file.

    Args:
        f: A path, an fsspec URL or a seekable file object.
        map_location: As in `torch.load`.
        pickle_module: As in `torch.load`.
        weights_only: As in `torch.load`, with the same default and the same environment variables.
        mmap: Map the file instead of reading it. The whole file is verified first.
        **pickle_load_args: As in `torch.load`.

    Returns:
        The object that was saved.

    Raises:
        DamagedCheckpoint: The file fails a checksum, is truncated or empty, or is a web page or a Git LFS pointer.
        OSError: The file cannot be read, or gave different bytes when it was read again.
        Exception: Any other error is the one that `torch.load` raises.

    Example:
        >>> state = torchward.load("model.pt", map_location="cpu")
        >>> model.load_state_dict(state)
    """
    options = {"map_location": map_location, "pickle_module": pickle_module, "weights_only": weights_only, "mmap": mmap}
    options |= pickle_load_args
    if not isinstance(f, str | os.PathLike):
        return _load(cast(BinaryIO, f), name_of(f), options)
    path = os.fsdecode(f)
    pending.wait_for(absolute(path))
    return again_if_replaced(lambda: _load_url(path, options) if is_url(path) else _load(path, path, options))


def _load_url(url: str, options: dict[str, Any]) -> Any:
    with open_read(url) as file:
        if not (options["mmap"] or url.endswith(".safetensors")):
            return _load(file, url, options | {"mmap": False})
        # torch maps a file, or recognizes safetensors, only when it is given a path.
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            with open(local := os.path.join(folder, f"download{os.path.splitext(url)[1]}"), "wb") as copy:
                shutil.copyfileobj(file, copy)
            return _load(local, url, options)


def _load(source: str | BinaryIO, name: str, options: dict[str, Any]) -> Any:
    start = 0
    with suppress(AttributeError, OSError):  # torch has its own error for a file that cannot seek.
        start = 0 if isinstance(source, str) else source.tell()

    def load_archive(archive: internals.TorchArchive) -> Any:
        if not archive.is_mapped:
            return unpickle_verified(archive)
        _raise_if_bad(archive.file, start, name)
        return archive.unpickle()

    try:
        if internals.can_hook_load():
            torch_load = internals.hooked_load(load_archive, lambda file, _: _raise_if_bad(file, start, name))
            return torch_load(source, **options)
        debug("verifying %s in a separate pass, because this torch.load cannot be hooked", name)
        _raise_if_bad(source, start, name)
        return internals.unguarded("load")(source, **options)
    except (DamagedCheckpoint, MemoryError):
        raise
    except Exception as error:
        # Check the whole file. That names every damaged tensor, and replaces torch's misleading errors.
        result = None
        with suppress(OSError, AttributeError, ValueError):
            result = _raise_if_bad(source, start, name)
        if not isinstance(error, FormatFault):
            raise
        if result is not None and result.verdict == "ok":  # The read was at fault, so the file must not be set aside.
            raise OSError(errno.EIO, f"It {printable(str(error))} on one reading, and not on the next", name) from None
        raise _damaged_checkpoint(damaged(name, "torch-zip", error)) from None


def _raise_if_bad(source: str | BinaryIO, start: int, name: str) -> formats.CheckResult | None:
    """Check the whole file. Raise `DamagedCheckpoint` if it is bad, and otherwise return the result."""
    if not isinstance(source, str):
        result = verify_whole(source, start, name)
    elif os.path.isfile(source):
        with open(source, "rb") as file:
            result = verify_whole(file, 0, name)
    else:
        return None  # Opening a pipe again would block for ever.
    if result.is_bad:
        raise _damaged_checkpoint(result) from None
    return result


def _damaged_checkpoint(result: formats.CheckResult) -> DamagedCheckpoint:
    return DamagedCheckpoint(f"{printable(result.path)} cannot be loaded.", result.findings)
