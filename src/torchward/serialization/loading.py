"""`torchward.load`: `torch.load`, with every checksum verified."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any, BinaryIO, cast

from torchward import formats
from torchward.findings import DamagedCheckpoint, printable
from torchward.formats.damage import damaged
from torchward.formats.errors import CannotJudge, Fault
from torchward.formats.source import Source
from torchward.formats.zip.directory import STORED, read_directory
from torchward.serialization import internals, pending
from torchward.serialization.gc_pause import collector_paused
from torchward.serialization.records import CheckedRecords
from torchward.serialization.saving import absolute, name_of
from torchward.storage.locations import again_if_replaced, is_url, open_read
from torchward.storage.thread_pool import ThreadPool, cores


def load(
    f: str | os.PathLike[str] | IO[bytes],
    map_location: Any = None,
    pickle_module: Any = None,
    *,
    weights_only: bool | None = None,
    mmap: bool | None = None,
    **pickle_load_args: Any,
) -> Any:
    """Load from a path, an fsspec URL or a file object as `torch.load` does, with the same defaults.

    Raises `DamagedCheckpoint` if a checksum fails, or the file is cut short, empty or no checkpoint at all. With
    `mmap=True` the whole file is verified first, and then mapped. Other errors are torch's own.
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
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:  # torch takes these only by path.
            with open(local := os.path.join(folder, f"download{os.path.splitext(url)[1]}"), "wb") as copy:
                shutil.copyfileobj(file, copy)
            return _load(local, url, options)


def _load(source: str | BinaryIO, name: str, options: dict[str, Any]) -> Any:
    start = 0
    with suppress(AttributeError, OSError):  # torch has the words for a file that cannot seek.
        start = 0 if isinstance(source, str) else source.tell()
    mapped = _maps_by_default() if options["mmap"] is None else options["mmap"]
    try:
        if load := internals.load_through(lambda file: _open_records(file, start, name, mapped=mapped)):
            with collector_paused():
                return load(source, **options)
        _verify(source, start, name)
        return internals.unguarded("load")(source, **options)
    except (DamagedCheckpoint, MemoryError):
        raise
    except Exception as error:
        second_look = None
        with suppress(OSError, AttributeError, ValueError):
            second_look = _verify(source, start, name)
        if not isinstance(error, Fault):
            raise
        if second_look is not None and second_look.verdict == "ok":  # Nobody should set this file aside.
            raise OSError(errno.EIO, f"It {printable(str(error))} on one reading, and not on the next", name) from None
        raise _refusal(damaged(name, "torch-zip", error)) from None


@contextmanager
def _open_records(file: BinaryIO, start: int, name: str, *, mapped: bool) -> Iterator[CheckedRecords | None]:
    """Records that are verified as they are read; or None, with all of them verified, where torch has to read."""
    whole = Source(file)
    source, records = whole.part(start, whole.size), []
    with suppress(CannotJudge):
        records = [] if mapped else read_directory(source)
    if not records or any(record.method != STORED or record.name.endswith("/constants.pkl") for record in records):
        _verify(file, start, name)
        yield None
        return
    with ThreadPool(cores()) as crew:
        checked = CheckedRecords(file, start, source, records, crew)
        yield checked
        checked.check_the_rest()


def _verify(source: str | BinaryIO, start: int, name: str) -> formats.CheckResult | None:
    """Raise if any of the file is bad, naming all the tensors that are."""
    if isinstance(source, str):
        if not os.path.isfile(source):  # Opening a pipe again would wait for ever.
            return None
        with open(source, "rb") as file:
            result = formats.verify_file(file, name)
    else:
        source.seek(start)
        result = formats.verify_file(source, name)
    if result.is_bad:
        raise _refusal(result) from None
    return result


def _refusal(result: formats.CheckResult) -> DamagedCheckpoint:
    return DamagedCheckpoint(f"{printable(result.path)} cannot be loaded.", result.findings)


def _maps_by_default() -> bool:
    try:
        from torch.utils.serialization import config
    except ImportError:  # Before torch 2.6.
        return False
    return bool(config.load.mmap)
