"""`torch.distributed.checkpoint`, saved to a local folder. Tested on torch 2.9, 2.13 and 2.14.

Left alone, it overwrites a checkpoint's shards in place, and overlooks an error in any writer thread but the first.
Here new shards are written beside the old ones under other names. `.metadata` says which files are the checkpoint,
so one rename of it switches over; then the shards get their usual names, and it is written once more.
"""

import dataclasses
import functools
import inspect
import io
import os
import re
import threading
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from torch import distributed
from torch.distributed.checkpoint import filesystem
from torch.distributed.checkpoint.api import CheckpointException

from torchward.guard.safety import contained, require_parameters
from torchward.guard.saves import folders
from torchward.guard.saves.faults import errno_under
from torchward.host.mounts import space_at
from torchward.record.save_report import SaveReport
from torchward.storage import syscalls
from torchward.storage.failure import NO_SPACE
from torchward.storage.full_disk import spill
from torchward.storage.save import warn_of_overwrite
from torchward.storage.sync import sync_folder

_WRITER = "distributed checkpoints"
_METADATA = ".metadata"
_STAGED = re.compile(r"\.torchward-[0-9a-f]{8}-(?=__\d+_\d+\.distcp$)")
# Other ranks may be holding the free space with new shards that they are about to find too large.
_OVERWRITE_TRIES = 3
_OVERWRITE_PAUSE_SECONDS = 1.0


def install(saver: Any) -> None:
    stock = saver._save_state_dict
    require_parameters(stock, "state_dict", "storage_writer", "process_group", "coordinator_rank", "no_dist")
    require_parameters(filesystem.FileSystemWriter.write_data, "self", "plan", "planner")
    require_parameters(filesystem.FileSystemWriter.finish, "self", "metadata", "results")
    signature = inspect.signature(stock)

    @functools.wraps(stock)
    def save_state_dict(*args: Any, **options: Any) -> Any:
        saving: AbstractContextManager[object] = nullcontext()
        with contained(_WRITER):
            call = signature.bind(*args, **options)
            call.apply_defaults()
            saving = _prepare(call.arguments)
        with saving:
            return stock(*args, **options)

    saver._save_state_dict = save_state_dict


def _prepare(arguments: Mapping[str, Any]) -> AbstractContextManager[object]:
    writer = arguments["storage_writer"]
    if type(getattr(writer, "fs", None)) is not filesystem.FileSystem:
        return nullcontext()
    if type(writer) is not filesystem.FileSystemWriter or not arguments.get("use_collectives", True):
        return folders.saving(os.fspath(writer.path), make=False)
    alone = arguments["no_dist"]
    coordinates = alone or distributed.get_rank(arguments["process_group"]) == arguments["coordinator_rank"]
    return _saving(writer, coordinates, alone)


@contextmanager
def _saving(writer: Any, coordinates: bool, alone: bool) -> Iterator[None]:
    path = os.fspath(writer.path)
    guarded = _Writer(writer, path)
    all_stopped = alone

    def is_unfinished() -> bool:
        return coordinates and all_stopped and not os.path.lexists(os.path.join(path, _METADATA))

    with folders.saving(path, make=True, is_unfinished=is_unfinished):
        if coordinates:  # No rank writes until the coordinator has sent the plan.
            _sweep(path)
        writer.write_data, writer.finish, writer.fs = guarded.write_data, guarded.finish, guarded.files
        try:
            yield
        except CheckpointException:  # Every rank has come back from the collective that raised it.
            all_stopped = True
            if coordinates:
                _sweep(path)
            raise
        finally:
            del writer.write_data, writer.finish
            writer.fs = guarded.stock_files


class _Files(filesystem.FileSystem):
    """Remembers what one attempt wrote and what went wrong, in whichever thread."""

    def __init__(self) -> None:
        self.written: list[str] = []
        self.errors: list[Exception] = []

    @contextmanager
    def create_stream(self, path: Any, mode: str) -> Generator[io.IOBase, None, None]:
        try:
            with super().create_stream(path, mode) as stream:
                self.written.append(os.fspath(path))
                yield stream
        except Exception as error:
            self.errors.append(error)
            raise

    def rm_file(self, path: Any) -> None:
        """Only asked of the old `.metadata`, which the rename replaces without a moment between."""

    def rename(self, path: Any, new_path: Any) -> None:
        _replace(os.fspath(path), os.fspath(new_path))


class _Writer:
    def __init__(self, writer: Any, path: str) -> None:
        self._writer = writer
        self._path = path
        self._write_data, self._finish, self.stock_files = writer.write_data, writer.finish, writer.fs
        self.files = _Files()

    def write_data(self, plan: Any, planner: Any) -> Any:
        needed, staged = None, plan
        with contained(_WRITER):
            needed = sum(filesystem._item_size(item) for item in plan.items if item.tensor_data is not None)
            if os.path.exists(os.path.join(self._path, _METADATA)):
                prefix = _staged(plan.storage_data.prefix)
                staged = dataclasses.replace(plan, storage_data=dataclasses.replace(plan.storage_data, prefix=prefix))
        return folders.save_files(
            self._path,
            lambda folder: self._attempt(folder, lambda: self._write_data(staged, planner)),
            needed=needed,
            overwrite=lambda: None if staged is plan else self._overwrite(plan, planner, needed or 0),
        )

    def _overwrite(self, plan: Any, planner: Any, needed: int) -> Any:
        own = [entry for entry in list(os.scandir(self._path)) if entry.name.startswith(plan.storage_data.prefix)]
        if not own or any(entry.is_symlink() for entry in own):
            return None
        if needed > space_at(self._path).free + sum(entry.stat().st_size for entry in own):
            return None
        warn_of_overwrite(self._path, SaveReport(self._path))
        with suppress(FileNotFoundError):  # Without it, a mixture of old and new shards cannot pass for a checkpoint.
            syscalls.unlink(os.path.join(self._path, _METADATA))
        for tries_left in reversed(range(_OVERWRITE_TRIES)):
            try:
                return self._attempt(self._path, lambda: self._write_data(plan, planner))
            except Exception as error:
                if not tries_left or errno_under(error) not in NO_SPACE:
                    raise
            time.sleep(_OVERWRITE_PAUSE_SECONDS)
        return None

    def finish(self, metadata: Any, results: list[list[Any]]) -> None:
        self._write_metadata(metadata, results)
        staged = {name for part in results for result in part if _STAGED.match(name := _file_of(result))}
        if not staged:
            return
        for name in sorted(staged):
            _give_usual_name(self._path, name)
        self._write_metadata(metadata, [[_renamed(result) for result in part] for part in results])
        _sweep(self._path)

    def _write_metadata(self, metadata: Any, results: list[list[Any]]) -> None:
        folders.save_files(self._path, lambda folder: self._attempt(folder, lambda: self._finish(metadata, results)))

    def _attempt(self, folder: str, step: Callable[[], Any]) -> Any:
        """Run one of the writer's steps in `folder`. If it fails, what it wrote is removed."""
        files, home = self.files, self._writer.path
        files.written, files.errors, self._writer.path = [], [], Path(folder)
        try:
            result = step()
            if files.errors:
                raise files.errors[0]
            return result
        except Exception:
            for thread in threading.enumerate():  # torch leaves them running if its own thread fails first.
                if getattr(thread, "_target", None) is filesystem._write_files_from_queue:
                    thread.join()
            for path in files.written:
                with suppress(OSError):
                    syscalls.unlink(path)
            raise
        finally:
            self._writer.path = home


def _staged(name: str) -> str:
    return f".torchward-{os.urandom(4).hex()}-{name}"


def _file_of(result: Any) -> str:
    return str(result.storage_data.relative_path)


def _renamed(result: Any) -> Any:
    place = dataclasses.replace(result.storage_data, relative_path=_STAGED.sub("", _file_of(result)))
    return dataclasses.replace(result, storage_data=place)


def _give_usual_name(folder: str, name: str) -> None:
    """As a second name, so that the checkpoint stays whole until `.metadata` is written again."""
    staged, usual = os.path.join(folder, name), os.path.join(folder, _STAGED.sub("", name))
    try:
        os.link(staged, second := os.path.join(folder, _staged(os.path.basename(usual))), follow_symlinks=False)
    except OSError:  # No hard links here.
        second = staged
    _replace(second, usual)


def _replace(source: str, path: str) -> None:
    earlier = spill.copy_behind(path)
    syscalls.replace(source, path)
    sync_folder(os.path.dirname(path))
    spill.release(earlier)


def _sweep(folder: str) -> None:
    """Remove the shards under temporary names, this save's or a killed one's, but none that `.metadata` refers to."""
    with contained(_WRITER), suppress(OSError):
        if staged := [name for name in os.listdir(folder) if _STAGED.match(name)]:
            metadata = Path(folder, _METADATA)
            in_use = metadata.read_bytes() if metadata.exists() else b""
            for name in staged:
                if name.encode() not in in_use:
                    syscalls.unlink(os.path.join(folder, name))
