"""`torch.distributed.checkpoint`, saved to a local folder. Tested on torch 2.9, 2.13 and 2.14.

Without the guard, torch 2.9 to 2.14 overwrite a checkpoint's shards in place, and overlook an error in any writer
thread but the first. The private names used here are checked in `install`, which otherwise leaves torch as it is.
"""

import functools
import glob
import inspect
import io
import os
import threading
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, TypeVar

from torch import distributed
from torch.distributed.checkpoint import filesystem
from torch.distributed.checkpoint.api import CheckpointException

from torchward.guard import internals
from torchward.guard.safety import contained, require_parameters
from torchward.guard.saves import folders
from torchward.storage import syscalls

_WRITER = "distributed checkpoints"
_METADATA = ".metadata"

T = TypeVar("T")


def install(saver: Any) -> None:
    original = getattr(saver, internals.DCP_SAVE)
    require_parameters(original, "state_dict", "storage_writer", "process_group", "coordinator_rank", "no_dist")
    require_parameters(filesystem.FileSystemWriter.write_data, "self", "plan", "planner")
    require_parameters(filesystem.FileSystemWriter.finish, "self", "metadata", "results")
    require_parameters(internals.dcp_item_size(filesystem), "item")
    signature = inspect.signature(original)

    @functools.wraps(original)
    def save_state_dict(*args: Any, **options: Any) -> Any:
        saving: AbstractContextManager[object] = nullcontext()
        with contained(_WRITER):
            call = signature.bind(*args, **options)
            call.apply_defaults()
            if type(getattr(call.arguments["storage_writer"], "fs", None)) is filesystem.FileSystem:
                saving = _saving(call.arguments)
        with saving:
            return original(*args, **options)

    setattr(saver, internals.DCP_SAVE, save_state_dict)


@contextmanager
def _saving(arguments: Mapping[str, Any]) -> Iterator[None]:
    writer, group, is_alone = arguments["storage_writer"], arguments["process_group"], arguments["no_dist"]
    rank = 0 if is_alone else distributed.get_rank(group)

    # A subclass may use the real path, or read the other ranks' files, as `HuggingFaceStorageWriter` does.
    path, is_plain = os.fspath(writer.path), type(writer) is filesystem.FileSystemWriter
    is_part = folders.holding(path) is not None
    with folders.saving(
        path, with_other_ranks=not is_alone, synchronized=True, staged=is_plain, dedicated=True
    ) as folder:
        if folder is None:
            yield
            return
        if not is_part:
            folder.as_raised = lambda error: CheckpointException("write", {rank: (error, [])})  # type: ignore[dict-item]
            if rank == 0:
                folder.make()
        files = _GuardedFileSystem(folder, path)
        replacements = {
            "fs": files,
            "write_data": functools.partial(files.write_data, writer.write_data),
            "finish": functools.partial(files.finish, writer.finish),
        }
        own = {name: vars(writer)[name] for name in replacements if name in vars(writer)}
        vars(writer).update(replacements)
        try:
            with folders.guarding_new_files(False):  # A shard is written from several threads, and is retried whole.
                yield
        finally:
            for name in replacements:
                delattr(writer, name)
            vars(writer).update(own)


class _GuardedFileSystem(filesystem.FileSystem):
    """Sends the writer's files where the transaction wants them, and notes the errors of every writer thread."""

    def __init__(self, folder: folders.GuardedFolder, path: str) -> None:
        self._folder, self._path = folder, path
        self._home = self._destination = folder.locate(path)
        self._written: list[str] = []
        self._errors: list[Exception] = []
        self._lock = threading.Lock()

    def write_data(self, original: Callable[..., T], plan: Any, planner: Any) -> T:
        needed = None
        with contained(_WRITER):
            needed = sum(
                internals.dcp_item_size(filesystem)(item) for item in plan.items if item.tensor_data is not None
            )
            if prefix := getattr(plan.storage_data, "prefix", None):
                self._folder.superseded += glob.glob(glob.escape(os.path.join(self._path, prefix)) + "*.distcp")
        return folders.save_files(self._home, lambda to: self._attempt(to, original, plan, planner), needed=needed)

    def finish(self, original: Callable[..., T], metadata: Any, results: Any) -> T:
        self._folder.superseded.append(os.path.join(self._path, _METADATA))
        return folders.save_files(self._home, lambda to: self._attempt(to, original, metadata, results))

    def mkdir(self, path: Any) -> None:
        super().mkdir(self._locate(path))

    @contextmanager
    def create_stream(self, path: Any, mode: str) -> Generator[io.IOBase, None, None]:
        try:
            with super().create_stream(self._prepare(path) if "w" in mode else path, mode) as stream:
                yield stream
        except Exception as error:
            self._errors.append(error)
            raise

    def rm_file(self, path: Any) -> None:
        """torch removes the old `.metadata` just before it renames the new one over it."""
        if not os.fspath(path).endswith(_METADATA):
            super().rm_file(path)

    def rename(self, path: Any, new_path: Any) -> None:
        syscalls.replace(self._locate(path), self._prepare(new_path))

    def _locate(self, path: Any) -> str:
        if not Path(path).is_relative_to(self._path):
            return str(path)
        return os.fspath(Path(self._destination, Path(path).relative_to(self._path)))

    def _prepare(self, path: Any) -> str:
        with self._lock:
            self._folder.before_write(self._folder.locate(os.fspath(path)))
            self._written.append(located := self._locate(path))
        return located

    def _attempt(self, destination: str, step: Callable[..., T], *args: Any) -> T:
        """Run one of the writer's steps into `destination`. If it fails, remove what it wrote."""
        self._written, self._errors, self._destination = [], [], destination
        try:
            result = step(*args)
            if self._errors:
                raise self._errors[0]
            return result
        except Exception:
            for thread in threading.enumerate():  # torch leaves them running if its own thread fails first.
                if getattr(thread, "_target", None) is getattr(filesystem, "_write_files_from_queue", False):
                    thread.join()
            for path in self._written:
                with suppress(OSError):
                    syscalls.unlink(path)
            raise
        finally:
            self._destination = self._home
