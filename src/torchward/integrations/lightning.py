"""Lightning's checkpoints through torchward: `Trainer(plugins=[TorchwardCheckpointIO()])`."""

import os
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from torchward.serialization.loading import load
from torchward.serialization.saving import save
from torchward.storage import folders
from torchward.storage.failure import save_error

if TYPE_CHECKING or "lightning" in sys.modules or "lightning_fabric" not in sys.modules:
    try:
        from lightning.fabric.plugins import CheckpointIO as _Base
    except ModuleNotFoundError:
        from lightning_fabric.plugins import CheckpointIO as _Base  # type: ignore[assignment]
else:
    from lightning_fabric.plugins import CheckpointIO as _Base

__all__ = ["TorchwardCheckpointIO"]


class TorchwardCheckpointIO(_Base):
    """Saves are atomic and durable and never fail silently, and loads verify every checksum."""

    def __init__(self) -> None:
        # Lightning ships under two names, each with its own classes, and a Trainer takes only plugins of its own.
        for name in ("lightning.fabric.plugins", "lightning_fabric.plugins"):
            if plugins := sys.modules.get(name):
                plugins.CheckpointIO.register(TorchwardCheckpointIO)

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | os.PathLike[str], storage_options: Any = None
    ) -> None:
        if storage_options is not None:
            raise TypeError("TorchwardCheckpointIO takes no storage_options. Configure fsspec instead.")
        path = os.path.expanduser(path)  # As Lightning's own plugin does.
        try:
            folders.make_folder(os.path.dirname(path))
        except OSError as error:
            raise save_error(error, path) from None
        save(checkpoint, path)

    def load_checkpoint(
        self, path: str | os.PathLike[str], map_location: Any = "cpu", weights_only: bool | None = None
    ) -> dict[str, Any]:
        checkpoint: dict[str, Any] = load(os.path.expanduser(path), map_location, weights_only=weights_only)
        return checkpoint

    def remove_checkpoint(self, path: str | os.PathLike[str]) -> None:
        with suppress(FileNotFoundError):
            folders.remove(os.path.expanduser(path))
