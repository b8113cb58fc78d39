"""transformers' `Trainer`. Tested on 4.57 and 5.27.

It resumes from the highest `checkpoint-N` without checking it, so that folder must not exist until it is complete.
"""

import functools
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torchward.guard.frameworks.sizes import tensor_bytes
from torchward.guard.safety import contained, require_parameters
from torchward.guard.saves import folders
from torchward.guard.saves.ranks import world_size

_WRITER = "Trainer's checkpoints"
# The methods to which `_save_checkpoint` passes the folder.
_STEPS = ("save_model", "_save_optimizer_and_scheduler", "_save_scaler", "_save_rng_state")
_LIBRARIES = ("transformers.", "peft.", "torch.", "torchward.")


def install(module: Any) -> None:
    trainer, original = module.Trainer, module.Trainer._save_checkpoint
    require_parameters(original, "self", "model", "trial")
    require_parameters(trainer.train, "self", "resume_from_checkpoint")
    require_parameters(module.TrainerState.save_to_json, "self", "json_path")
    steps = [name for name in _STEPS if hasattr(trainer, name)]
    for name in steps:
        require_parameters(getattr(trainer, name), ..., ...)

    @functools.wraps(original)
    def save_checkpoint(self: Any, model: object, trial: object, *args: Any, **options: Any) -> Any:
        saving: AbstractContextManager[folders.GuardedFolder | None] = nullcontext()
        with contained(_WRITER):
            name = f"{module.PREFIX_CHECKPOINT_DIR}-{self.state.global_step}"
            ranks_can_meet = self.args.world_size in (1, world_size())
            saving = folders.saving(
                os.path.join(self._get_output_dir(trial=trial), name),
                with_other_ranks=ranks_can_meet and self.args.world_size > 1,
                staged=ranks_can_meet and _runs_only_library_code(self, steps),
                dedicated=ranks_can_meet,
            )
        with saving as folder:
            if folder is not None:
                folder.size = lambda: tensor_bytes([self.model], [] if self.args.save_only_model else [self.optimizer])
                if self.args.should_save:
                    folder.make()
                # It does this itself only if it finds the folder at its real path.
                if (
                    self.args.save_strategy != "no"
                    and getattr(self.state, "best_global_step", 0) == self.state.global_step > 0
                ):
                    self.state.best_model_checkpoint = folder.name
            return original(self, model, trial, *args, **options)

    for name in steps:
        setattr(trainer, name, _redirected(getattr(trainer, name)))
    module.TrainerState.save_to_json = _publishing(module.TrainerState.save_to_json, module.TRAINER_STATE_NAME)
    trainer._save_checkpoint = save_checkpoint
    trainer.train = _recovering(trainer.train, module.get_last_checkpoint)


def _runs_only_library_code(trainer: Any, steps: list[str]) -> bool:
    """Other code may compute the folder's path, record it, or read files back, so it needs the save made in place.

    So do FSDP and DeepSpeed, and a background upload of `output_dir`, which would include the staging folder.
    """
    if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled or trainer.args.push_to_hub:
        return False
    model = trainer.accelerator.unwrap_model(trainer.model)
    tokenizer = getattr(trainer.data_collator, "tokenizer", None)
    saved: tuple[Any, ...] = (trainer.model, model, getattr(model, "config", None), trainer.processing_class, tokenizer)
    methods = [getattr(trainer, name) for name in (*steps, "_save")] + [trainer.state.save_to_json]
    methods += [each.save_pretrained for each in saved if hasattr(each, "save_pretrained")]
    return all(map(_is_from_library, methods))


def _is_from_library(method: Any) -> bool:
    """Look at each wrapper's globals, since `functools.wraps` copies `__module__`."""
    function = getattr(method, "__func__", method)
    module = getattr(function, "__globals__", {}).get("__name__", "")
    if hasattr(function, "__wrapped__") and not _is_from_library(function.__wrapped__):
        return False
    return bool(module.startswith(_LIBRARIES))


def _redirected(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def step(self: Any, *args: Any, **options: Any) -> Any:
        return original(self, *map(folders.locate, args[:1]), *args[1:], **options)

    return step


def _publishing(original: Callable[..., None], last_file: str) -> Callable[..., None]:
    """`trainer_state.json` is the last file. The upload and the rotation that follow need the finished folder."""

    @functools.wraps(original)
    def save_to_json(self: Any, json_path: Any) -> None:
        original(self, folders.locate(json_path))
        if (folder := folders.current()) and json_path == os.path.join(folder.name, last_file):
            folder.publish()

    return save_to_json


def _recovering(original: Callable[..., Any], get_last_checkpoint: Callable[[str], str | None]) -> Callable[..., Any]:
    """On another machine, `run` did not know where to look, and the script may have chosen an unfinished folder."""

    @functools.wraps(original)
    def train(self: Any, resume_from_checkpoint: Any = None, *args: Any, **options: Any) -> Any:
        with contained(_WRITER):
            folders.recover_in(output_dir := os.path.realpath(self.args.output_dir))
            if isinstance(resume_from_checkpoint, str | os.PathLike) and not os.path.lexists(resume_from_checkpoint):
                parent, name = os.path.split(os.path.realpath(resume_from_checkpoint))
                if parent == output_dir and os.path.isdir(os.path.join(parent, f".{name}.set-aside")):
                    resume_from_checkpoint = get_last_checkpoint(self.args.output_dir)
        return original(self, resume_from_checkpoint, *args, **options)

    return train
