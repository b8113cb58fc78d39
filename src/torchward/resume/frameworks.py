"""The training loops of `Trainer`, Lightning and Stable-Baselines3, which are followed like the loops of a script.

Their own checkpoints cannot give an exact resume. Lightning's have neither the random number generators nor the
position in the epoch. Both leave out the running loss and most callbacks' state, and both load by unpickling.
Tested with transformers 5.27, Lightning 2.6 and Stable-Baselines3 2.9.
"""

import os
import re
import time
from types import FrameType
from typing import Any

from torchward.resume import frames

_TRAINER_LOOPS = r"Trainer\.(_inner_training_loop|_run_epoch)\.for (epoch|update_step|_)"
_LIGHTNING_LOOPS = r"_?(FitLoop|TrainingEpochLoop)\.run\.while"

# By the end of a file's path, a pattern for the `LoopSource.key` of its training loops.
_LOOPS = {
    "transformers/trainer.py": _TRAINER_LOOPS,
    "stable_baselines3/common/on_policy_algorithm.py": r"OnPolicyAlgorithm\.learn\.while",
    "stable_baselines3/common/off_policy_algorithm.py": r"OffPolicyAlgorithm\.learn\.while",
    **{
        f"{package}/loops/{name}.py": _LIGHTNING_LOOPS
        for package in ("lightning/pytorch", "pytorch_lightning")
        for name in ("fit_loop", "training_epoch_loop")
    },
}
_REPORTING = re.compile(
    r"(lightning\.pytorch|pytorch_lightning)\.(callbacks\.progress|profilers)\b|transformers\.utils\.notebook"
)


def is_reporting(kind: type) -> bool:
    """Whether a class is a framework's progress bar or profiler, whose state belongs to this process."""
    return any(_REPORTING.match(str(each.__module__)) for each in kind.__mro__)


def training_loops(path: str) -> tuple[str, re.Pattern[str]] | None:
    """If this is a framework's file with training loops, return its name and a pattern for their keys."""
    path = path.replace(os.sep, "/")
    return next(((name, re.compile(keys)) for name, keys in _LOOPS.items() if path.endswith(f"/{name}")), None)


def describe_position(frame: FrameType) -> str | None:
    """Return the position in the framework's own terms, if `frame` runs one of its loops."""
    if (trainer := _lightning_trainer(frame)) is not None:
        return f"epoch {trainer.current_epoch:,}, global step {trainer.global_step:,}"
    if hasattr(trainer := _owner(frame), "num_timesteps"):
        return f"timestep {trainer.num_timesteps:,}"
    if trainer is not None:
        return f"epoch {int(trainer.state.epoch or 0):,}, global step {trainer.state.global_step:,}"
    return None


def is_ending(frame: FrameType) -> bool:
    """Whether Lightning has been told to stop. With that state restored, it would not enter the epoch again."""
    trainer = _lightning_trainer(frame)
    return trainer is not None and bool(trainer.should_stop or trainer.global_step >= trainer.max_steps > -1)


def only_sets_flag(handler: object) -> bool:
    """Whether this is Lightning's handler for SIGTERM, which has no effect until a validation has ended."""
    names = [getattr(each, "__name__", "") for each in getattr(handler, "signal_handlers", ())]
    return bool(names) and set(names) <= {"_sigterm_notifier_fn", "_sigterm_handler_fn"}


def prevent_hang_on_sigterm(handler: object) -> None:
    """Have Lightning's handler only set its flag, now that all ranks have the signal.

    In Lightning 2.6 it also broadcasts, and signals the other ranks. A rank that is signalled twice waits for ever.
    """
    parts = getattr(handler, "signal_handlers", [])
    for index, part in enumerate(parts):
        if getattr(part, "__name__", "") == "_sigterm_notifier_fn" and part.__self__.trainer.world_size > 1:
            parts[index] = lambda *_, connector=part.__self__: setattr(connector, "received_sigterm", True)


def capture_clocks(frame: FrameType) -> list[float]:
    """Return how much of Lightning's `max_time` has passed, as its own checkpoints do."""
    return [timer.time_elapsed() for timer in _callbacks(frame, "time_remaining")]


def restore_clocks(frame: FrameType, elapsed: list[float]) -> None:
    """Lightning's intervals start again, because `time.monotonic` means nothing on another machine."""
    for timer, seconds in zip(_callbacks(frame, "time_remaining"), elapsed, strict=False):
        timer.load_state_dict({"time_elapsed": {"train": 0.0}})
        timer.load_state_dict({"time_elapsed": {"train": seconds - timer.time_elapsed()}})
    for owner in [_lightning_trainer(frame), *_callbacks(frame, "_last_time_checked")]:
        for name in ("_last_val_time", "_last_time_checked"):
            if getattr(owner, name, None) is not None:
                setattr(owner, name, time.monotonic())


def _callbacks(frame: FrameType, attribute: str) -> list[Any]:
    callbacks = getattr(_lightning_trainer(frame), "callbacks", ())
    return [each for each in callbacks if hasattr(each, attribute)]


def _owner(frame: FrameType) -> Any:
    return frames.read(frame)["self"] if training_loops(frame.f_code.co_filename) else None


def _lightning_trainer(frame: FrameType) -> Any:
    return getattr(_owner(frame), "trainer", None) if "lightning" in frame.f_globals.get("__name__", "") else None
