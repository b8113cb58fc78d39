"""`torchward.Checkpoints`: whatever stops a job, its next start goes on from the newest good checkpoint."""

import errno
import logging
import operator
import os
import signal
import time
from collections.abc import Iterator, Mapping
from concurrent import futures
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from functools import partial
from types import TracebackType
from typing import Any, SupportsFloat

from torchward.checkpoint import names, restoring
from torchward.checkpoint.distributed.ranks import Ranks, world_size
from torchward.checkpoint.preemption import Watch
from torchward.checkpoint.pruning import Pruner
from torchward.checkpoint.retention import Metrics, Retention
from torchward.checkpoint.state import capture as states
from torchward.checkpoint.state.capture import State
from torchward.checkpoint.step_saving import StepSave
from torchward.findings import DamagedCheckpoint, SaveError
from torchward.serialization import saving
from torchward.storage import folders, locations, remote
from torchward.storage.failure import save_error
from torchward.storage.lock import Lock, lock_folder

log = logging.getLogger("torchward")


class Checkpoints:
    """The checkpoints of one job, in a folder or under an fsspec URL. Under `torchrun`, every rank makes each call.

    `keep` is how many of the latest stay, and all do by default. Besides those stay each step that is a multiple of
    `keep_every`, and the best by the metric that `keep_lowest` or `keep_highest` names. With `background=False` a
    save waits for the disk, and takes no copy of the state in memory.

    A `with` block holds the folder against other jobs, holds SIGTERM and SIGUSR1 for `should_stop`, and at its end
    waits for the last save.
    """

    __module__ = "torchward"

    def __init__(
        self,
        folder: str | os.PathLike[str],
        keep: int | None = None,
        *,
        keep_every: int | None = None,
        keep_lowest: str | None = None,
        keep_highest: str | None = None,
        background: bool = True,
    ) -> None:
        self._folder = _located(os.fsdecode(folder))
        self._retention = Retention(
            None if keep is None else _whole("keep", keep, 1),
            None if keep_every is None else _whole("keep_every", keep_every, 1),
            keep_lowest,
            keep_highest,
        )
        self._background = background
        self._pruner = Pruner(self._folder, self._retention)
        self._watch = Watch()
        self._told_to_stop = False
        self._depth = 0
        self._channels: tuple[Ranks, Ranks] | None = None
        self._holds_folder = False
        self._lock: Lock | None = None
        self._pending: Future[None] | None = None
        self._last_saved: tuple[int, Metrics] | None = None

    def __enter__(self) -> "Checkpoints":
        if world_size() > 1 or os.environ.get("WORLD_SIZE", "1") == "1":  # Else the ranks have yet to meet.
            self._hold_folder()
        self._depth += 1
        self._watch.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._depth -= 1
        if self._depth:
            return
        abandoned = isinstance(error, GeneratorExit)  # `steps` without `with`: Python would ignore what is raised here.
        try:
            if abandoned:
                futures.wait([self._pending] if self._pending else [])  # A failure then sets the exit code.
            else:
                self._wait()
        except Exception as failure:
            if error is None or isinstance(error, SystemExit):
                raise
            log.error("torchward: the last save failed as well: %s", failure)
        finally:
            self._release()
            told, self._told_to_stop = self._told_to_stop, False
            number = self._watch.stop()
        if number is None or told or isinstance(error, SaveError | DamagedCheckpoint):
            return
        if abandoned and signal.getsignal(number) == signal.SIG_DFL:
            signal.raise_signal(number)
        if isinstance(error, Exception):  # The signal reached a worker or another rank first.
            log.error("torchward: signal %d came during a step that failed, and is not saved", number, exc_info=error)
        if error is None or isinstance(error, Exception):
            raise SystemExit(128 + number)

    def steps(
        self, state: State, total: int, every: int | None = None, *, every_seconds: float | None = None
    ) -> Iterator[int]:
        """Restore `state`, then yield each step from the one after that to `total`, which counts from 1.

        A step is saved once the loop's body has ended: each `every`-th, the first that ends `every_seconds` after
        the last save, and the last. On SIGTERM or SIGUSR1 the step is finished and saved, and the process exits with
        128 plus the signal's number. A step that the body leaves by `break` or an exception is not saved.
        """
        total = _whole("total", total, 0)
        every = None if every is None else _whole("every", every, 1)
        if every_seconds is not None and not every_seconds > 0:
            raise ValueError(f"every_seconds must be above 0, not {every_seconds!r}.")
        return self._steps(state, total, every, every_seconds)

    def restore(self, state: State) -> int | None:
        """Load the newest good checkpoint into `state`, and return its step, or None if the folder has none.

        Raises `DamagedCheckpoint` if there are some and none is good, and `ValueError` if its keys are not `state`'s.
        """
        try:
            self._wait()
            if self._depth:
                self._hold_folder()
            ranks = self._ranks()
            ranks.each(lambda: states.prepare(state))
            saved = restoring.restore_newest(self._folder, state, ranks, holds_folder=self._holds_folder)
            if saved is None:
                return None
            ranks.first(lambda: self._pruner.trust(saved))
            return saved.step
        finally:
            if not self._depth:
                self._release()

    def save(self, step: int, state: State, metrics: Mapping[str, SupportsFloat] | None = None) -> None:
        """Save `state` as it is now. Outside a `with` block, this waits until it is durable.

        A metric that `metrics` lacks is looked for in `state`. Raises `SaveError`, here or from the next call.
        """
        step = _whole("step", step, 0)
        try:
            self._wait()
            self._hold_folder()
            ranks, writers = self._meet()
            scores = ranks.each(lambda: self._scores(state, metrics or {}))
            if ranks.highest(step, -step) != [step, -step]:
                raise ValueError(f"Rank {ranks.rank} is saving step {step}, and another rank is saving another.")
            path = ranks.first(lambda: self._ready_path(step, sharded=ranks.size > 1))
            prune = partial(self._pruner.prune, path, step, scores, writers)
            save = StepSave(path, step, scores, prune, background=self._background and self._depth > 0)
            self._pending = save.start(state, ranks, writers)
            self._last_saved = step, scores
        finally:
            if not self._depth:
                self._release()

    def should_stop(self) -> bool:
        """Whether any rank has had SIGTERM or SIGUSR1. Raises, on every rank, the error of a background save."""
        self._watch.start()
        number, _ = self._agree(due=False)
        self._told_to_stop |= bool(number)
        return bool(number)

    def _steps(self, state: State, total: int, every: int | None, seconds: float | None) -> Iterator[int]:
        with nullcontext() if self._depth else self:
            self._watch.start()
            first = (self.restore(state) or 0) + 1
            states.warn_of_copies(state)
            saved_at = time.monotonic()
            for step in range(first, total + 1):
                yield step
                stop, due = self._agree(due=seconds is not None and time.monotonic() - saved_at >= seconds)
                if stop or due or step == total or (every is not None and step % every == 0):
                    # The body may have saved this step with metrics, and then changed the state.
                    again = self._last_saved if self._last_saved and self._last_saved[0] == step else None
                    self.save(step, state, again and again[1])
                    saved_at = time.monotonic()
                    self._exit_if_signalled(step)
            self._wait()
            self._exit_if_signalled(max(total, first - 1))
            self._watch.stop()  # What follows the loop has no step to finish.

    def _exit_if_signalled(self, saved: int) -> None:
        number, _ = self._agree(due=False)
        if not number:
            return
        self._wait()
        if self._ranks().rank == 0:
            log.warning("torchward: step %d is saved; exiting on %s", saved, signal.Signals(number).name)
        self._told_to_stop = True
        raise SystemExit(128 + number)

    def _agree(self, *, due: bool) -> tuple[int, bool]:
        """One small all-reduce: the signal that any rank has had, or 0, and whether the clock of any says to save."""
        pending = self._pending
        failed = pending is not None and pending.done() and pending.exception() is not None
        number, any_due, any_failed = self._ranks().highest(self._watch.received or 0, due, failed)
        if number:
            self._watch.received = number
        if any_failed:
            self._wait()
        return number, bool(any_due)

    def _scores(self, state: State, metrics: Mapping[str, SupportsFloat]) -> Metrics:
        kept_by = {name: state[name] for name in self._retention.metric_names if name in state}
        scores = {**kept_by, **metrics}
        return {str(name): float(value) for name, value in scores.items() if value is not None}

    def _wait(self) -> None:
        if (pending := self._pending) is not None:
            pending.exception()
            self._pending = None
            pending.result()

    def _ranks(self) -> Ranks:
        return self._meet()[0]

    def _meet(self) -> tuple[Ranks, Ranks]:
        """A channel for this thread, and one for the writer thread."""
        if self._channels is None:
            self._channels = Ranks(), Ranks()
        return self._channels

    def _hold_folder(self) -> None:
        if not self._holds_folder:
            self._ranks().first(self._lock_folder)
            self._holds_folder = True

    def _lock_folder(self) -> None:
        try:
            folders.make_folder(self._folder)
        except OSError as error:
            raise save_error(error, self._folder) from None
        self._lock = lock_folder(self._folder)
        folders.sweep(self._folder)

    def _ready_path(self, step: int, *, sharded: bool) -> str:
        assert self._lock is not None
        path = names.path_of(self._folder, step, sharded=sharded)
        try:
            folders.make_folder(self._folder)
            self._lock.confirm()
        except OSError as error:
            raise (error if error.errno == errno.EBUSY else save_error(error, path)) from None
        return path

    def _release(self) -> None:
        lock, self._lock, self._holds_folder = self._lock, None, False
        channels, self._channels = self._channels or (), None
        if lock is not None:
            lock.release()
        for ranks in channels:
            ranks.close()


def _located(folder: str) -> str:
    if not folder:
        raise ValueError("folder is empty. For the working folder, pass '.'.")
    if locations.is_url(folder):
        return remote.local_path(folder) or folder.rstrip("/")
    return saving.absolute(folder)


def _whole(name: str, value: Any, least: int) -> int:
    with suppress(TypeError):
        if not isinstance(value, bool) and (number := operator.index(value)) >= least:
            return number
    raise ValueError(f"{name} must be a whole number, {least} or more, not {value!r}.")
