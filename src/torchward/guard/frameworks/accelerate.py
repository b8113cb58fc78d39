"""accelerate's `save_state`. Tested on 1.15 and 1.16.

Without the guard, it deletes old checkpoints before it writes the new one, and overwrites a folder file by file.
"""

import functools
import os
import shutil
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from torchward.guard.frameworks.sizes import tensor_bytes
from torchward.guard.safety import contained, require_parameters
from torchward.guard.saves import folders
from torchward.guard.saves.ranks import world_size
from torchward.storage.folders import delete_tree, files_under

_WRITER = "accelerate's checkpoints"
_PLAIN_ENGINES = ("NO", "MULTI_")  # FSDP, DeepSpeed and the others write files of their own, at the real path.


class _DeferringShutil(threading.local):
    """Replaces `shutil` in accelerate's module, so that the only checkpoint is not deleted before there is another."""

    deferred: str | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(shutil, name)

    def rmtree(self, path: str, *args: Any, **options: Any) -> None:
        folder, (parent, name) = folders.current(), os.path.split(path)
        if folder is not None and folder.name != path and os.listdir(parent) == [name]:
            self.deferred = path
            folder.superseded = [os.path.join(path, file) for file in files_under(path)]
        else:
            shutil.rmtree(path, *args, **options)


class _RedirectingOs:
    """Replaces `os` in accelerate's module, so that an empty folder does not appear while its files are staged."""

    def __getattr__(self, name: str) -> Any:
        return getattr(os, name)

    def makedirs(self, path: Any, *args: Any, **options: Any) -> None:
        if (folder := folders.current()) is not None and folder.name == os.fspath(path):
            folder.make()
        os.makedirs(folders.locate(path), *args, **options)


def install(module: Any) -> None:
    accelerator, original = module.Accelerator, module.Accelerator.save_state
    require_parameters(original, "self", "output_dir")
    require_parameters(accelerator.load_state, "self", "input_dir")
    require_parameters(module.save_accelerator_state, "output_dir")
    require_parameters(module.save_custom_state, "obj", "path")
    deferring = _DeferringShutil()

    @functools.wraps(original)
    def save_state(self: Any, output_dir: Any = None, *args: Any, **options: Any) -> Any:
        saving: AbstractContextManager[folders.GuardedFolder | None] = nullcontext()
        with contained(_WRITER):
            saving = _saving(self, output_dir)
        deferring.deferred, iteration = None, self.project_configuration.iteration
        try:
            with saving as folder:
                if folder is not None:
                    folder.size = lambda: tensor_bytes(self._models, self._optimizers)
                location = original(self, output_dir, *args, **options)
        except BaseException:
            self.project_configuration.iteration = iteration  # It counts only the saves that succeed.
            raise
        if deferring.deferred is not None:
            delete_tree(deferring.deferred)
        return location if folder is None or not folder.is_staged else Path(folder.with_real_paths(str(location)))

    module.shutil, module.os = deferring, _RedirectingOs()
    module.save_accelerator_state = _redirected(module.save_accelerator_state, 0)
    module.save_custom_state = _redirected(module.save_custom_state, 1)
    accelerator.save_state = save_state
    accelerator.load_state = _recovering(accelerator.load_state)


def _saving(accelerator: Any, output_dir: Any) -> AbstractContextManager[folders.GuardedFolder | None]:
    home = None
    if accelerator.project_configuration.automatic_checkpoint_naming:
        home = os.fspath(accelerator.project_dir)  # It takes every name in `checkpoints` for a checkpoint.
        output_dir = os.path.join(home, "checkpoints", f"checkpoint_{accelerator.save_iteration}")
    if not output_dir:
        return nullcontext()
    ranks_can_meet = accelerator.num_processes in (1, world_size())
    # A hook may compute the folder's path, record it, or read files back.
    is_plain = (
        accelerator.distributed_type.value.startswith(_PLAIN_ENGINES) and not accelerator._save_model_state_pre_hook
    )
    return folders.saving(
        os.fsdecode(output_dir),
        with_other_ranks=ranks_can_meet and accelerator.num_processes > 1,
        staged=ranks_can_meet and is_plain,
        dedicated=ranks_can_meet,
        home=home,
    )


def _redirected(original: Callable[..., Any], position: int) -> Callable[..., Any]:
    @functools.wraps(original)
    def save(*args: Any, **options: Any) -> Any:
        return original(*(folders.locate(arg) if n == position else arg for n, arg in enumerate(args)), **options)

    return save


def _recovering(original: Callable[..., Any]) -> Callable[..., Any]:
    """On another machine, `run` did not know where to look for a killed save."""

    @functools.wraps(original)
    def load_state(self: Any, input_dir: Any = None, *args: Any, **options: Any) -> Any:
        with contained(_WRITER):
            path = input_dir and os.path.realpath(os.path.expanduser(input_dir))
            for folder in filter(None, {self.project_dir, path, path and os.path.dirname(path)}):
                folders.recover_in(os.fspath(folder))
        return original(self, input_dir, *args, **options)

    return load_state
