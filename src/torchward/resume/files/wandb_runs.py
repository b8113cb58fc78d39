"""Weights & Biases: a resumed job continues the same run, and logs no step twice. Tested on wandb 0.32."""

import functools
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torchward.resume.files.hooks import current_overlay, state
from torchward.resume.files.overlay import CatchUpPhase
from torchward.resume.files.scope import unguarded


@dataclass
class _Run:
    """One call of `wandb.init`. `step` is W&B's step of the next row, and rows below `logged` are already there."""

    id: str
    step: int = 0
    logged: int = 0
    is_continued: bool = False
    held: list[Callable[[], object]] = field(default_factory=list)


_runs: list[_Run] = []


def install(wandb: Any, logged_rows: Callable[[], dict[str, int]]) -> None:
    """`logged_rows` returns the number of rows in each run of earlier launches, in the order of their `init` calls."""
    if not callable(original := getattr(wandb, "init", None)) or not hasattr(wandb, "sdk"):
        return  # The folder of logs that is also called `wandb`.

    @functools.wraps(original)
    def init(*arguments: Any, **options: Any) -> Any:
        with unguarded:
            earlier = list(logged_rows().items())[len(_runs) : len(_runs) + 1]
            is_held = current_overlay() is not None
        if earlier and len(arguments) < 4:  # `id` is the fourth parameter.
            options.update(id=earlier[0][0], resume="allow", resume_from=None, fork_from=None)
        elif is_held and not logged_rows():  # A drill must not leave a run behind.
            options["mode"] = "disabled"
        run = original(*arguments, **options)
        if not run.disabled and not (_runs and _runs[-1].id == run.id and not earlier):
            tracked = _Run(run.id, is_continued=bool(earlier))
            # After a kill, the server may not have received the last rows. Offline, each went to the disk.
            tracked.logged = earlier[0][1] if earlier and run.offline else run.step
            tracked.step = 0 if earlier else tracked.logged
            _runs.append(tracked)
            _record(tracked)
            _watch(wandb, run, tracked)
        return run

    wandb.init = init


def _watch(wandb: Any, run: Any, tracked: _Run) -> None:
    original = run.log

    @functools.wraps(original)
    def log(data: Any, step: int | None = None, commit: bool | None = None, **options: Any) -> None:
        with unguarded:
            overlay = current_overlay()
        row = tracked.step if step is None else step
        ends_row = step is None if commit is None else commit
        tracked.step = max(tracked.step, row + ends_row)
        if tracked.is_continued:
            if row < tracked.logged:
                return
            if run.offline and not wandb.patched["tensorboard"]:  # An offline run starts counting from zero again.
                step, commit = row, ends_row

        def send() -> None:
            original(data, step=step, commit=commit, **options)
            _record(tracked, row + 1)

        if overlay is None:
            send()
        elif overlay.phase == CatchUpPhase.REPLAY:
            data = dict(data)
            tracked.held.append(send)

    if wandb.log == original:
        wandb.log = log
    run.log = log


def _record(run: _Run, rows: int = 0) -> None:
    if state.overlay is None and state.journal is not None:
        with unguarded:
            state.journal.add("wandb", f"{_process_name()} {run.id}", rows)


def _process_name() -> str:
    """Each rank may have a run of its own."""
    multiprocessing = sys.modules.get("multiprocessing")
    return os.environ.get("RANK") or (multiprocessing.current_process().name if multiprocessing else "MainProcess")


def of_this_process(logged_rows: dict[str, int]) -> dict[str, int]:
    prefix = f"{_process_name()} "
    return {name.removeprefix(prefix): rows for name, rows in logged_rows.items() if name.startswith(prefix)}


def capture() -> dict[str, int]:
    return {run.id: run.step for run in _runs}


def restore(steps: dict[str, int]) -> None:
    for run in _runs:
        run.step = steps.get(run.id, run.step)


def release() -> None:
    """Log the rows of the replayed steps."""
    for run in _runs:
        while run.held:
            run.held.pop(0)()
