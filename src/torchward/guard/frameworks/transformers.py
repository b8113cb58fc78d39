"""transformers: `Trainer`'s checkpoints and `save_pretrained`. Tested on 4.57 and 5.27.

Their large files go through safetensors and `torch.save`. What is added here is the folder, and its small files.
"""

import builtins
import functools
import io
import os
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from torchward.guard.imports import when_imported
from torchward.guard.safety import contained, require_parameters
from torchward.guard.saves import folders
from torchward.guard.saves.files import save_bytes

_WRITER = "transformers' checkpoints"
_TEXT_WRITERS = (
    "configuration_utils",
    "feature_extraction_utils",
    "generation.configuration_utils",
    "image_processing_base",
    "modeling_utils",
    "processing_utils",
    "trainer_callback",
    "video_processing_utils",
)


def guard_trainer(trainer: Any) -> None:
    stock = trainer.Trainer._save_checkpoint
    require_parameters(stock, "self", "model", "trial")

    @functools.wraps(stock)
    def save_checkpoint(self: Any, model: object, trial: object, *args: Any, **options: Any) -> Any:
        saving: AbstractContextManager[object] = nullcontext()
        with contained(_WRITER):
            name = f"{trainer.PREFIX_CHECKPOINT_DIR}-{self.state.global_step}"
            path = os.path.join(self._get_output_dir(trial=trial), name)
            last_file = os.path.join(path, trainer.TRAINER_STATE_NAME)
            alone = self.args.world_size == 1  # Another rank might be writing still.
            saving = folders.saving(
                path, make=self.args.should_save, is_unfinished=lambda: alone and not os.path.exists(last_file)
            )
        with saving:
            return stock(self, model, trial, *args, **options)

    trainer.Trainer._save_checkpoint = save_checkpoint


def guard_models(modeling: Any) -> None:
    stock = modeling.PreTrainedModel.save_pretrained
    require_parameters(stock, "self", "save_directory")

    @functools.wraps(stock)
    def save_pretrained(self: Any, save_directory: Any, *args: Any, **options: Any) -> Any:
        if not isinstance(save_directory, str | os.PathLike) or folders.holding(path := os.fsdecode(save_directory)):
            return stock(self, save_directory, *args, **options)
        with folders.saving(path, make=False) as folder:
            # An upload, or another rank after a barrier, would read the files before they had taken their places.
            distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
            folder.together = not (args or options.get("push_to_hub") or distributed)
            return stock(self, save_directory, *args, **options)

    modeling.PreTrainedModel.save_pretrained = save_pretrained


def guard_tokenizers(tokenization: Any) -> None:
    """Their files are written from Rust, so on a full disk the whole step is done again elsewhere."""
    stock = tokenization.PreTrainedTokenizerBase.save_pretrained
    require_parameters(stock, "self", "save_directory")

    @functools.wraps(stock)
    def save_pretrained(self: Any, save_directory: Any, *args: Any, **options: Any) -> Any:
        if not isinstance(save_directory, str) or folders.holding(save_directory) is None:
            return stock(self, save_directory, *args, **options)
        return folders.save_files(save_directory, lambda folder: stock(self, folder, *args, **options))

    tokenization.PreTrainedTokenizerBase.save_pretrained = save_pretrained


def guard_text_files(package: Any) -> None:
    """Give these modules an `open` of their own, which differs only while a checkpoint folder is being saved."""
    for name in _TEXT_WRITERS:
        when_imported(f"transformers.{name}", lambda module: setattr(module, "open", _open))


def _open(file: Any, *args: Any, **options: Any) -> Any:
    if args == ("w",) and options == {"encoding": "utf-8"} and isinstance(file, str | os.PathLike):
        with contained(_WRITER):
            if folders.holding(path := os.fsdecode(file)) is not None:
                return _TextFile(path)
    return builtins.open(file, *args, **options)


class _TextFile(io.StringIO):
    """Saved at the end of its `with` block, which is how all of those modules use a file."""

    def __init__(self, path: str) -> None:
        super().__init__(newline=os.linesep)
        self.name = path

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if kind is None:
            save_bytes(_WRITER, self.name, self.getvalue().encode())
