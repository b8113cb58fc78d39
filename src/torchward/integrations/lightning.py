"""A Lightning plugin that saves and loads through torchward: `Trainer(plugins=[TorchwardCheckpointIO()])`."""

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
    """A `CheckpointIO` whose saves are atomic, durable and never fail silently, and whose loads are verified.

    It takes no arguments, and works with both `lightning` and `pytorch_lightning`.

    Example:
        >>> trainer = lightning.Trainer(plugins=[TorchwardCheckpointIO()])
        >>> trainer.fit(model, loader, ckpt_path=torchward.latest("ckpt"))
    """

    def __init__(self) -> None:
        # Lightning ships under two names, each with its own classes, and a Trainer accepts only its own kind.
        for name in ("lightning.fabric.plugins", "lightning_fabric.plugins"):
            if plugins := sys.modules.get(name):
                plugins.CheckpointIO.register(TorchwardCheckpointIO)

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | os.PathLike[str], storage_options: Any = None
    ) -> None:
        """Save a checkpoint with `torchward.save`, creating its folder if necessary.

        Args:
            checkpoint: The trainer's state.
            path: A path or an fsspec URL.
            storage_options: Must be None.

        Raises:
            SaveError: The write failed. Any old file is intact.
            TypeError: `storage_options` was given.
        """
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
        """Load a checkpoint with `torchward.load`.

        Args:
            path: A path or an fsspec URL.
            map_location: As in `torch.load`.
            weights_only: As in `torch.load`.

        Returns:
            The trainer's state.

        Raises:
            DamagedCheckpoint: The file fails verification.
        """
        checkpoint: dict[str, Any] = load(os.path.expanduser(path), map_location, weights_only=weights_only)
        return checkpoint

    def remove_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """Delete a checkpoint, if it exists.

        Args:
            path: A path or an fsspec URL.
        """
        with suppress(FileNotFoundError):
            folders.remove(os.path.expanduser(path))
