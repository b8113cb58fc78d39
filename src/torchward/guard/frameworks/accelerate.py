"""accelerate's `save_state`. Tested on 1.15 and 1.16.

Left alone, it deletes old checkpoints before it writes the new one, and overwrites a folder one file at a time.
"""

import functools
import os
import shutil
import threading
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from torchward.guard.safety import contained, require_parameters
from torchward.guard.saves import folders
from torchward.guard.saves.folders import Folder
from torchward.host.mounts import space_at
from torchward.record.save_report import SaveReport
from torchward.storage.save import warn_of_overwrite

_WRITER = "accelerate's checkpoints"
# The other engines write files of their own and meet at barriers, after which a rank may read what another wrote.
_PLAIN_ENGINES = ("NO", "MULTI_")


class _Shutil(threading.local):
    """Stands in for `shutil` in accelerate's module, to put off deleting the last checkpoint until there is another."""

    making: str | None = None
    spared: str | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(shutil, name)

    def rmtree(self, path: str, *args: Any, **options: Any) -> None:
        if self.making not in (None, path) and os.listdir(os.path.dirname(path)) == [os.path.basename(path)]:
            self.spared = path
        else:
            shutil.rmtree(path, *args, **options)

    def delete_spared(self) -> None:
        path, self.spared = self.spared, None
        if path is not None:
            shutil.rmtree(path)


_shutil = _Shutil()


def install(module: Any) -> None:
    stock, stock_files = module.Accelerator.save_state, module.save_accelerator_state
    require_parameters(stock, "self", "output_dir")
    require_parameters(stock_files, "output_dir")

    @functools.wraps(stock)
    def save_state(self: Any, output_dir: Any = None, *args: Any, **options: Any) -> Any:
        saving: AbstractContextManager[Folder | None] = nullcontext()
        with contained(_WRITER):
            saving = _saving(self, output_dir)
        try:
            with saving as folder:
                if folder is not None:
                    folder.make_room = lambda: _make_room(self, folder)
                location = stock(self, output_dir, *args, **options)
            _shutil.delete_spared()
            return location
        finally:
            _shutil.making = _shutil.spared = None

    @functools.wraps(stock_files)
    def save_accelerator_state(output_dir: Any, *args: Any, **options: Any) -> Any:
        """The job's own hooks have run by now, so nothing reads a file back before the end."""
        with contained(_WRITER):
            if (folder := folders.holding(os.fspath(output_dir))) is not None:
                folder.together = module.PartialState().distributed_type.value.startswith(_PLAIN_ENGINES)
        return stock_files(output_dir, *args, **options)

    module.shutil = _shutil
    module.save_accelerator_state = save_accelerator_state
    module.Accelerator.save_state = save_state


def _saving(accelerator: Any, output_dir: Any) -> AbstractContextManager[Folder | None]:
    alone = accelerator.num_processes == 1
    if accelerator.project_configuration.automatic_checkpoint_naming:
        parent = os.path.join(accelerator.project_dir, "checkpoints")
        _shutil.making = path = os.path.join(parent, f"checkpoint_{accelerator.save_iteration}")
        # It refuses a folder that is there already, and takes every name in the parent for a checkpoint.
        return folders.saving(path, make=False, is_unfinished=lambda: alone, out_of=parent)
    if output_dir is None:
        return nullcontext()
    return folders.saving(os.fsdecode(output_dir), make=True, is_unfinished=lambda: alone)


def _make_room(accelerator: Any, folder: Folder) -> bool:
    """Delete the spared checkpoint after all, if the new one fits only in its place."""
    if (old := _shutil.spared) is None:
        return False
    if space_at(old).free + _size_of(old) + _size_of(folder.path) < _tensor_bytes(accelerator):
        return False
    warn_of_overwrite(old, SaveReport(old))
    _shutil.delete_spared()
    return True


def _size_of(folder: str) -> int:
    return sum(os.lstat(os.path.join(parent, name)).st_size for parent, _, names in os.walk(folder) for name in names)


def _tensor_bytes(accelerator: Any) -> int:
    tensors = [tensor for model in accelerator._models for tensor in (*model.parameters(), *model.buffers())]
    for optimizer in accelerator._optimizers:
        tensors += [value for state in optimizer.state.values() for value in state.values() if torch.is_tensor(value)]
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)
