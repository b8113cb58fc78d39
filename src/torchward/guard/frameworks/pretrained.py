"""`save_pretrained` of transformers' models and tokenizers (tested on 4.57 and 5.27) and of peft's adapters (0.22).

Without the guard, a model's old shards are deleted first, and its config is overwritten before its weights.
"""

import functools
import glob
import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from torchward.guard.frameworks.sizes import tensor_bytes
from torchward.guard.safety import require_parameters
from torchward.guard.saves import folders
from torchward.guard.saves.files import save_bytes
from torchward.guard.saves.ranks import world_size

_SHARDS = "*-[0-9][0-9][0-9][0-9][0-9]-of-[0-9][0-9][0-9][0-9][0-9]*"


def guard_models(modeling: Any) -> None:
    original = modeling.PreTrainedModel.save_pretrained
    require_parameters(original, "self", "save_directory")
    signature = inspect.signature(original)

    @functools.wraps(original)
    def save_pretrained(self: Any, save_directory: Any, *args: Any, **options: Any) -> Any:
        given = signature.bind_partial(self, save_directory, *args).arguments | options
        # An upload, or another rank after a barrier, reads the files from the path that was given.
        is_read_back = given.get("push_to_hub") or given.get("distributed_checkpoint")
        with _saving(
            save_directory, staged=not (is_read_back or getattr(self.config, "distributed_config", None))
        ) as folder:
            if folder is None:
                return original(self, save_directory, *args, **options)
            if not folder.dedicated:
                folder.size = lambda: tensor_bytes([self])
            directory = folders.locate(save_directory)
            shards = glob.glob(os.path.join(glob.escape(folder.real_path(os.fspath(directory))), _SHARDS))
            with folder.tracking_removal(map(folder.locate, shards)):
                return original(self, directory, *args, **options)

    modeling.PreTrainedModel.save_pretrained = save_pretrained
    if hasattr(modeling, "create_and_tag_model_card"):
        modeling.create_and_tag_model_card = _after_publishing(modeling.create_and_tag_model_card)


def _after_publishing(original: Callable[..., Any]) -> Callable[..., Any]:
    """This begins the upload of `push_to_hub=True`, whose failure must not undo the save."""

    @functools.wraps(original)
    def create_model_card(*args: Any, **options: Any) -> Any:
        if (folder := folders.current()) is not None and not folder.dedicated:
            folder.publish()
        return original(*args, **options)

    return create_model_card


def guard_adapters(peft_model: Any) -> None:
    original = peft_model.PeftModel.save_pretrained
    require_parameters(original, "self", "save_directory")

    @functools.wraps(original)
    def save_pretrained(self: Any, save_directory: Any, *args: Any, **options: Any) -> Any:
        with _saving(save_directory, staged=True) as folder:
            directory = folders.locate(save_directory)
            if folder is not None and folder.is_staged and options.get("is_main_process", True):
                card = os.path.join(directory, "README.md")  # peft updates the model card that it finds.
                if not os.path.lexists(card) and (old := Path(folder.real_path(card))).is_file():
                    save_bytes("peft's save_pretrained", card, old.read_bytes())
            return original(self, directory, *args, **options)

    peft_model.PeftModel.save_pretrained = save_pretrained


def guard_tokenizers(tokenization: Any) -> None:
    """`tokenizer.json` is written from Rust, so on a full disk the whole step is repeated."""
    original = tokenization.PreTrainedTokenizerBase.save_pretrained
    require_parameters(original, "self", "save_directory")

    @functools.wraps(original)
    def save_pretrained(self: Any, save_directory: Any, *args: Any, **options: Any) -> Any:
        def write_into(directory: str) -> tuple[str, Any]:
            return directory, original(self, directory, *args, **options)

        uploads = options.get("push_to_hub") or args[2:]
        with nullcontext() if uploads else _saving(save_directory, staged=True, may_swap=False) as folder:
            if folder is None:
                return original(self, save_directory, *args, **options)
            directory = os.fspath(folders.locate(save_directory))
            folder.before_write(os.path.join(directory, "tokenizer.json"))
            written_to, paths = folders.save_files(directory, write_into)
        return paths and tuple(path and _moved(path, written_to, os.fspath(save_directory)) for path in paths)

    tokenization.PreTrainedTokenizerBase.save_pretrained = save_pretrained


def _moved(path: Any, source: str, destination: str) -> Any:
    return os.path.join(destination, os.path.relpath(path, source)) if source != destination else path


@contextmanager
def _saving(directory: object, *, staged: bool, may_swap: bool = True) -> Iterator[folders.GuardedFolder | None]:
    if not isinstance(directory, str | os.PathLike) or not os.fspath(directory) or os.path.isfile(directory):
        yield None
        return
    may_swap = may_swap and world_size() == 1  # Several ranks may each be saving to this folder, on their own.
    with folders.saving(os.fsdecode(directory), staged=staged, dedicated=False, may_swap=may_swap) as folder:
        if folder is not None:
            folder.make()
        yield folder
