"""`torch.jit.save` and `torch.export.save`, neither of which goes through `torch.save`."""

import functools
import io
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from torchward.guard.memory_files import has_memory_files, memory_file
from torchward.guard.saves import torch_writer
from torchward.guard.saves.files import LibrarySave, save_guarded
from torchward.serialization.archive import archive_name
from torchward.storage.files.commit import TempFile
from torchward.storage.save import FileContent
from torchward.storage.sync import copy_into

_SCRIPT, _EXPORT = "torch.jit.save", "torch.export.save"


def prepare_script(
    original: Callable[..., None], program: Any, path: object, args: Sequence[Any], options: Mapping[str, Any]
) -> Callable[[], None] | None:
    """TorchScript's writer aborts the process when a write fails, so it is only ever given memory to write to."""
    if not isinstance(path, str) or "\0" in path or not archive_name(path):
        return None

    def content(size: int, write: Callable[[TempFile], None]) -> LibrarySave:
        unguarded = functools.partial(original, program, path, *args, **options)
        return LibrarySave(_SCRIPT, FileContent(write, size), unguarded, torch_writer.as_runtime_error(_SCRIPT))

    def in_bytes() -> LibrarySave:
        data = program.save_to_buffer(*args, **options)  # Its inner folder is `archive`, not the file's name.
        return content(len(data), lambda temp: temp.write(data))

    def in_memory_file(file: io.FileIO) -> LibrarySave:
        original(program, torch_writer.alias(f"/proc/self/fd/{file.fileno()}", path), *args, **options)
        return content(os.fstat(file.fileno()).st_size, functools.partial(_copy, file))

    def save_through(fd: int) -> None:
        with io.FileIO(fd) as file:
            save_guarded(path, functools.partial(in_memory_file, file))

    if (
        has_memory_files()
        and os.path.isdir("/proc/self/fd")
        and not _size_is_limited()
        and torch_writer.takes_aliases()
    ):
        return functools.partial(save_through, memory_file())
    return functools.partial(save_guarded, path, in_bytes)


def _size_is_limited() -> bool:
    """`ulimit -f` holds for memory files too."""
    if sys.platform == "win32":
        return False
    import resource

    return resource.getrlimit(resource.RLIMIT_FSIZE)[0] != resource.RLIM_INFINITY


def _copy(file: io.FileIO, temp: TempFile) -> None:
    file.seek(0)
    copy_into(temp.fd, file)


def prepare_export(
    original: Callable[..., None], program: object, f: object, args: Sequence[Any], options: Mapping[str, Any]
) -> Callable[[], None] | None:
    def save_to(destination: object) -> None:
        original(program, destination, *args, **options)

    if not isinstance(f, str | os.PathLike) or not isinstance(path := os.fspath(f), str) or not archive_name(path):
        return None
    by_torch = os.path.isdir(os.path.join(torch.export.__path__[0], "pt2_archive"))  # Before 2.8, by `zipfile`.
    by_name = by_torch and torch_writer.takes_aliases()

    def write(temp: TempFile) -> None:
        if by_name:
            torch_writer.write_by_name(temp, save_to, _Alias(torch_writer.alias(temp.path, path), path))
        else:
            torch_writer.write_by_file(temp, save_to)

    save = LibrarySave(_EXPORT, FileContent(write, measure=lambda: torch_writer.measure(save_to)), lambda: save_to(f))
    if by_torch:
        save = replace(save, as_raised=torch_writer.as_runtime_error(_EXPORT))
    return functools.partial(save_guarded, path, save)


@dataclass(frozen=True)
class _Alias(os.PathLike[str]):
    """Shows as the path that was asked for, in the warning that torch logs about an unusual suffix."""

    opens: str
    shows: str

    def __fspath__(self) -> str:
        return self.opens

    def __str__(self) -> str:
        return self.shows
