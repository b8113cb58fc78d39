"""Weights & Biases: a resumed job continues the same run, and has each step once. Tested on wandb 0.32.

A killed job loses the rows that W&B had buffered, in offline mode too. So their numbers are journaled, and a resume
logs again those that W&B lacks.
"""

import functools
import glob
import os
import shutil
import struct
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from torchward.findings.debug import debug
from torchward.resume.files.hooks.state import current_overlay, state
from torchward.resume.files.journal import FileJournal
from torchward.resume.files.overlay import CatchUpPhase
from torchward.resume.files.scope import unguarded
from torchward.resume.protocol import ResumeSettings
from torchward.storage import syscalls

_LOG_HEADER_BYTES, _LOG_BLOCK_BYTES = 7, 32768
_CHUNK_HEADER = struct.Struct("<IHB")  # Checksum, length and kind.
_LAST_CHUNKS = (1, 4)  # A whole record, or the end of one.


@dataclass
class _RunProgress:
    """How far the job has come in one run.

    Attributes:
        step: W&B's step of the next row.
        calls: How often the job has called `log`.
        log: Logs a row at a step, unless W&B has that step already. None for a run that needs no such care.
        held: The calls of the replayed steps.
    """

    step: int = 0
    calls: int = 0
    log: Callable[[Any, int, bool], None] | None = None
    held: list[tuple[Any, int, bool]] = field(default_factory=list)


_runs: dict[str, _RunProgress] = {}  # By id, in the order of their start.
_at_snapshot: dict[str, list[int]] = {}
_on_refusal: list[Callable[[], object]] = []


def install(wandb: Any, journal: FileJournal) -> None:
    if not callable(original := getattr(wandb, "init", None)) or not hasattr(wandb, "sdk"):
        return  # The folder of logs that is also called `wandb`.
    with unguarded:
        is_resumed = current_overlay() is not None

    @functools.wraps(original)
    def init(*arguments: Any, **options: Any) -> Any:
        if (settings := ResumeSettings.from_environment()) is not None and settings.drill_steps:
            return original(*arguments, **options | {"mode": "disabled"})
        with unguarded:
            recorded = list(_journaled(journal)) if is_resumed else []
            earlier = _run_to_continue(recorded) if len(arguments) < 4 else None  # `id` is the fourth parameter.
            before = _listing(options.get("dir") or os.environ.get("WANDB_DIR") or os.curdir)
        if earlier is not None:
            options.update(id=earlier, resume="allow", resume_from=None, fork_from=None)
        previous, run = wandb.run, original(*arguments, **options)
        if run is not previous and not run.disabled:
            _runs[run.id] = _RunProgress(0 if earlier else run.step)
            _record(run.id)
            _watch(wandb, run, is_continued=earlier is not None)
            if state.overlay is not None:
                _on_refusal.append(functools.partial(_remove_run, wandb, run.settings.sync_dir, before))
        return run

    wandb.init = init


def _run_to_continue(recorded: list[str]) -> str | None:
    """The calls of `init` in skipped iterations, as in earlier folds of a cross-validation, do not come again."""
    phase = overlay.phase if (overlay := current_overlay()) else CatchUpPhase.ACCEPTED
    if phase == CatchUpPhase.SKIPPING:
        return next(reversed(_at_snapshot), None)
    candidates = [*_at_snapshot, *recorded] if phase == CatchUpPhase.SET_UP else recorded
    return next((run for run in candidates if run not in _runs), None)


def _watch(wandb: Any, run: Any, *, is_continued: bool) -> None:
    original, progress = run.log, _runs[run.id]
    if (is_continued or state.overlay) and not wandb.patched["tensorboard"]:  # That takes no explicit steps.
        with unguarded:
            stored = _steps_stored_offline(run) if run.offline else run.step
        progress.log = lambda data, step, commit: None if step < stored else original(data, step=step, commit=commit)

    @functools.wraps(original)
    def log(data: Any, step: int | None = None, commit: bool | None = None, **options: Any) -> None:
        with unguarded:
            overlay = current_overlay()
        row = progress.step if step is None else step
        ends_row = step is None if commit is None else commit
        if overlay is not None:
            if overlay.phase == CatchUpPhase.REPLAY:
                progress.held.append((dict(data), row, ends_row))
        elif progress.log is None:
            original(data, step=step, commit=commit, **options)
        else:
            progress.log(data, row, ends_row)
        progress.step, progress.calls = max(progress.step, row + ends_row), progress.calls + 1
        _record(run.id, progress.calls, _numbers(data), row, ends_row)

    if wandb.log == original:
        wandb.log = log
    run.log = log


def _numbers(data: Any) -> dict[str, Any]:
    """Leave out images, tables and the like."""
    values = {key: value.item() if getattr(value, "shape", None) == () else value for key, value in data.items()}
    nested = {key: _numbers(value) for key, value in values.items() if isinstance(value, dict)}
    plain = {key: value for key, value in values.items() if isinstance(value, int | float | str)}
    return {str(key): value for key, value in (plain | nested).items()}


def _record(run: str, *call: object) -> None:
    if state.overlay is None and state.journal is not None:
        with unguarded:
            state.journal.add("wandb", f"{_process_name()} {run}", *call)


def _journaled(journal: FileJournal) -> dict[str, dict[int, list[Any]]]:
    """Return this process's runs, each with the arguments of its calls of `log`, by their number."""
    runs: dict[str, dict[int, list[Any]]] = {}
    for _, (kind, name, *call) in journal.records():
        process, _, run = name.rpartition(" ")
        if kind == "wandb" and process == _process_name():
            runs.setdefault(run, {}).update({call[0]: call[1:]} if call else {})
    return runs


def _steps_stored_offline(run: Any) -> int:
    """Read the run's transaction logs, which have LevelDB's log format after a header. wandb has no reader for them."""
    steps, root = 0, os.path.dirname(run.settings.sync_dir)
    for path in glob.glob(os.path.join(glob.escape(root), "offline-run-*", f"run-{glob.escape(run.id)}.wandb")):
        try:
            for payload in _transaction_log(path):
                record = sys.modules["wandb.proto.wandb_internal_pb2"].Record.FromString(payload)
                if record.HasField("history"):
                    steps = max(steps, record.history.step.num + 1)
        except Exception as error:
            debug("cannot read all of %s: %s", path, error)
    return steps


def _transaction_log(path: str) -> Iterator[bytes]:
    with open(path, "rb") as file:
        payload, offset = b"", _LOG_HEADER_BYTES
        while block := file.read(_LOG_BLOCK_BYTES):
            while offset + _CHUNK_HEADER.size <= len(block):
                _, length, kind = _CHUNK_HEADER.unpack_from(block, offset)
                if (offset := offset + _CHUNK_HEADER.size + length) > len(block):
                    return
                payload += block[offset - length : offset]
                if kind in _LAST_CHUNKS:
                    yield payload
                    payload = b""
            offset = 0


def _process_name() -> str:
    """Each rank, and each script of a pipeline, may have runs of its own."""
    multiprocessing = sys.modules.get("multiprocessing")
    name = multiprocessing.current_process().name if multiprocessing else "MainProcess"
    return f"{os.path.basename(sys.argv[0])}:{os.environ.get('RANK') or name}"


def _listing(root: Any) -> dict[str, str | None]:
    """Return what W&B's folder holds, with the target of each of its links to the latest run."""
    paths = glob.glob(os.path.join(glob.escape(os.path.abspath(root)), "wandb", "*"))
    return {path: os.readlink(path) if os.path.islink(path) else None for path in paths}


def _remove_run(wandb: Any, folder: str, before: dict[str, str | None]) -> None:
    wandb.teardown(exit_code=1)
    if os.path.basename(folder) not in map(os.path.basename, before):
        shutil.rmtree(folder, ignore_errors=True)
    for path, target in before.items():
        if target is not None:
            with suppress(OSError):
                syscalls.unlink(path)
                syscalls.symlink(target, path)


def capture() -> dict[str, list[int]]:
    return _at_snapshot | {run: [progress.step, progress.calls] for run, progress in _runs.items()}


def will_resume(captured: dict[str, list[int]]) -> None:
    _at_snapshot.update(captured)


def reached_snapshot() -> None:
    for run, (step, calls) in _at_snapshot.items():
        progress = _runs.setdefault(run, _RunProgress())
        progress.step, progress.calls = step, calls


def accept(journal: FileJournal) -> None:
    """Log the rows that were lost with the earlier launch, and those of the replayed steps."""
    with unguarded:
        journaled = _journaled(journal) if any(progress.log for progress in _runs.values()) else {}
    for run, progress in _runs.items():
        _record(run)
        if progress.log is not None:
            calls = _at_snapshot.get(run, [0, 0])[1]
            for number, call in sorted(journaled.get(run, {}).items()):
                if number <= calls:
                    progress.log(*call)
            for number, (data, step, commit) in enumerate(progress.held, calls + 1):
                progress.log(data, step, commit)
                _record(run, number, _numbers(data), step, commit)
        progress.held.clear()


def refuse() -> None:
    with unguarded:
        while _on_refusal:
            _on_refusal.pop()()
