"""`torchward.Checkpoints`: whatever stops a job, its next start continues from the newest good checkpoint."""

import operator
import os
import signal
import sys
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from traceback import format_exception_only
from types import TracebackType
from typing import Any, SupportsFloat

import torch

from torchward import formats
from torchward.checkpoint import layout, reading
from torchward.checkpoint.distributed.ranks import world_size
from torchward.checkpoint.notices import notify
from torchward.checkpoint.preemption import SignalHolder, exit_for
from torchward.checkpoint.pruning import Retention
from torchward.checkpoint.state import gradients, plain_loaders
from torchward.checkpoint.state.job_state import JobState, StateDict
from torchward.checkpoint.state.values import describe
from torchward.checkpoint.store import StepStore
from torchward.checkpoint.versions import too_old
from torchward.findings import DamagedCheckpoint, SaveError, notes, printable
from torchward.findings.debug import debug
from torchward.serialization.background import prepare_async
from torchward.storage import locations

_SECONDS_AFTER_SECOND_CTRL_C = 2.0


class Checkpoints:
    """Saves a training job as it runs, and resumes it from the newest good checkpoint.

    Use it in a `with` block. The block locks the folder against other jobs, holds stop signals until the current step
    is saved, and waits for the last save at its end. Under `torchrun`, every rank makes every call.

    Args:
        folder: A path or an fsspec URL. It is created if necessary.
        keep: Number of recent checkpoints to keep. `None` keeps all. The newest checkpoint whose parameters are
            finite is always kept.
        keep_every: Also keep each step that is a multiple of this.
        keep_lowest: Also keep the checkpoint with the lowest value of this metric.
        keep_highest: Also keep the checkpoint with the highest value of this metric.
        background: Whether a save waits only for a copy in memory. With `False` it waits for the disk instead.
        new_keys: Keys of `state` that a checkpoint may lack, because they were added later. They then keep their
            values. In a dict, each key maps to a function that initializes it once the rest has been restored.
        start_from: What to load while `folder` has no checkpoint. Either the path of a checkpoint that has the keys
            of `state`, or a function that loads one itself and returns the number of steps already done.

    Raises:
        ValueError: An argument is out of range.
        RuntimeError: torch is older than 2.4.
        OSError: On entering the block, with `EBUSY`, if another job has locked the folder.

    Example:
        >>> loader = torchdata.stateful_dataloader.StatefulDataLoader(dataset, batch_size=64, shuffle=True)
        >>> state = {"model": model, "optim": optim, "loader": loader}
        >>> with torchward.Checkpoints("ckpt", keep=3) as checkpoints:
        ...     for step in checkpoints.steps(state, total=10_000, every=500):
        ...         train_one_step()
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
        new_keys: Collection[str] | Mapping[str, Callable[[], object]] = (),
        start_from: str | os.PathLike[str] | Callable[[], int | None] | None = None,
    ) -> None:
        if reason := too_old("torchward.Checkpoints", torch.__version__):
            raise RuntimeError(f"{reason}. Upgrade torch, or use torchward.save and torchward.latest.")
        self._retention = Retention(
            None if keep is None else _require_int("keep", keep, minimum=1),
            None if keep_every is None else _require_int("keep_every", keep_every, minimum=1),
            keep_lowest,
            keep_highest,
        )
        self._store = StepStore(os.fsdecode(folder), self._retention)
        self._background = background
        self._new_keys = [new_keys] if isinstance(new_keys, str) else new_keys
        self._start_from = start_from if start_from is None or callable(start_from) else os.fsdecode(start_from)
        self._signals = SignalHolder()
        self._job_knows_of_signal = False
        self._depth = 0  # Of nested `with` blocks.
        self._restored: JobState | None = None
        self._has_restored = False
        self._last_saved: tuple[int, dict[str, float]] | None = None
        self._was_finite = True
        self._has_warned_of_loader = False
        gradients.watch_optimizer_steps()
        plain_loaders.watch()
        plain_loaders.forget()

    def __enter__(self) -> "Checkpoints":
        if world_size() > 1 or os.environ.get("WORLD_SIZE", "1") == "1":  # Otherwise there is no process group yet.
            self._store.lock()
        self._depth += 1
        self._signals.start(polled=False)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._depth -= 1
        if self._depth:
            return
        # A loop over `steps` with no `with` block was left early. Python would ignore an exception raised here.
        abandoned = isinstance(error, GeneratorExit)
        try:
            self._abandon_save_after_second_ctrl_c()
            if abandoned:
                self._store.is_idle(timeout=None)  # A failure that nobody collects sets the exit code.
            else:
                self._store.wait()
        except KeyboardInterrupt:
            self._abandon_save_after_second_ctrl_c()
            raise
        except Exception as failure:
            if error is None or isinstance(error, SystemExit):
                raise
            notify(f"the last save failed as well: {failure}")
        finally:
            self._store.close()
            self._restored = None  # Let the script free its model.
            job_knows, self._job_knows_of_signal = self._job_knows_of_signal, False
            pressed_twice = self._signals.ctrl_c_count > 1
            number = self._signals.stop()
        if number is None or job_knows or pressed_twice or isinstance(error, SaveError | DamagedCheckpoint):
            return
        if abandoned and signal.getsignal(number) == signal.SIG_DFL:
            signal.raise_signal(number)
        if isinstance(error, Exception):  # The signal reached a worker or another rank first.
            reason = format_exception_only(error)[0].strip()
            notify(f"{signal.Signals(number).name} came during a step that failed, which is not saved: {reason}")
        if error is None or isinstance(error, Exception):
            raise exit_for(number)

    def steps(
        self, state: StateDict, total: int, every: int | None = None, *, every_seconds: float | None = None
    ) -> Iterator[int]:
        """Restore `state`, then yield the numbers of the remaining steps and save as they end.

        The last step is always saved. A step that is left by `break` or an exception is not. On SIGTERM, SIGUSR1,
        SIGUSR2, SIGHUP or Ctrl-C, the current step is finished and saved, and the job exits.

        Args:
            state: A dict of everything to save: models, optimizers, loaders, tensors and plain values.
            total: The number of the last step. Steps count from 1.
            every: Save each step that is a multiple of this.
            every_seconds: Save the first step that ends this long after the previous save.

        Returns:
            An iterator over the step numbers.

        Raises:
            SystemExit: After a signal, with 128 plus its number. After Ctrl-C it is also a `KeyboardInterrupt`.
            SaveError: A save failed.
            DamagedCheckpoint, TypeError, ValueError: As for `restore`.

        Example:
            >>> for step in checkpoints.steps(state, total=10_000, every_seconds=600):
            ...     train_one_step()
        """
        total = _require_int("total", total, minimum=0)
        every = None if every is None else _require_int("every", every, minimum=1)
        if every_seconds is not None and not every_seconds > 0:
            raise ValueError(f"every_seconds must be above 0, not {every_seconds!r}.")
        return self._steps(state, total, every, every_seconds)

    def restore(self, state: StateDict) -> int | None:
        """Load the newest good checkpoint into `state`, in place. Newer ones that are damaged are set aside.

        Args:
            state: A dict with the keys that were saved.

        Returns:
            The checkpoint's step, or None if there is nothing to resume from.

        Raises:
            DamagedCheckpoint: The folder has checkpoints, and all of them are damaged.
            TypeError: `state` holds a value that could not be saved and loaded.
            ValueError: The checkpoint has other keys than `state`.

        Example:
            >>> first_step = (checkpoints.restore(state) or 0) + 1
        """
        return self._restore(state, total=None)

    def save(self, step: int, state: StateDict, metrics: Mapping[str, SupportsFloat] | None = None) -> None:
        """Save `state` as it is now, and then prune. Outside a `with` block, this waits for the disk.

        Args:
            step: The number of the step that has just ended.
            state: A dict of everything to save.
            metrics: Values for `keep_lowest` and `keep_highest`. A metric that is missing here is taken from `state`.

        Raises:
            SaveError: This save failed, or the previous one failed in the background.
            TypeError: `state` holds a value that could not be loaded again.

        Example:
            >>> checkpoints.save(step, state, {"val_loss": val_loss})
        """
        self._save(_require_int("step", step, minimum=0), state, metrics, at_end_of_step=False)

    def _save(
        self, step: int, state: StateDict, metrics: Mapping[str, SupportsFloat] | None, *, at_end_of_step: bool
    ) -> None:
        with self._using_store():
            self._store.lock()
            ranks = self._store.ranks
            if not self._has_restored and self._last_saved is None:
                ranks.on_first(lambda: self._warn_about_later_steps(step))
            scores, captured = ranks.on_all(
                lambda: (
                    self._collect_metrics(state, metrics or {}),
                    JobState(state, earlier=self._restored).capture(at_end_of_step=at_end_of_step),
                )
            )
            if plain_loaders.any_in_mid_epoch():
                captured.data[layout.HEADER]["in_plain_loader"] = True
                self._warn_about_plain_loader(f"a resume from step {step} will not be exact")
            is_finite = self._store.save(step, captured, scores, background=self._background and self._depth > 0)
            if self._was_finite and not is_finite:
                self._warn_not_finite(step, "saved")
            self._last_saved, self._was_finite = (step, scores), is_finite

    def should_stop(self) -> bool:
        """Tell a loop of your own whether to save and stop. Call it after each step, on every rank.

        Returns:
            Whether any rank has received SIGTERM, SIGUSR1, SIGUSR2, SIGHUP or Ctrl-C.

        Raises:
            SaveError: A background save failed.

        Example:
            >>> if checkpoints.should_stop():
            ...     checkpoints.save(step, state)
            ...     break
        """
        self._signals.start()
        number, _ = self._poll_ranks(save_is_due=False)
        self._job_knows_of_signal |= bool(number)
        return bool(number)

    def _steps(self, state: StateDict, total: int, every: int | None, seconds: float | None) -> Iterator[int]:
        with nullcontext() if self._depth else self:
            first = (self._restore(state, total) or 0) + 1
            self._signals.start()
            saved_at = time.monotonic()
            for step in range(first, total + 1):
                yield step
                stop, due = self._poll_ranks(save_is_due=seconds is not None and time.monotonic() - saved_at >= seconds)
                if stop or due or step == total or (every is not None and step % every == 0):
                    # The loop's body may have saved this step with metrics, and then changed the state.
                    saved_step, metrics = self._last_saved or (None, None)
                    self._save(step, state, metrics if saved_step == step else None, at_end_of_step=True)
                    saved_at = time.monotonic()
                    self._exit_if_signalled(step)
                elif step == first and self._background and world_size() == 1 and (seconds or (every or total) < total):
                    prepare_async(dict(state))  # The optimizers have made their state by now.
            self._store.wait()
            self._exit_if_signalled(max(total, first - 1))
            self._signals.stop()  # The code after the loop has no step to finish.

    @contextmanager
    def _using_store(self) -> Iterator[None]:
        """Wait for the previous save. Outside a `with` block, release the folder afterwards."""
        try:
            self._store.wait()
            yield
        finally:
            if not self._depth:
                self._store.close()

    def _restore(self, state: StateDict, total: int | None) -> int | None:
        with self._using_store():
            if self._depth:
                self._store.lock()
            ranks = self._store.ranks
            earlier = self._restored if self._restored and self._restored.state is state else None
            job = self._restored = ranks.on_all(lambda: JobState(state, earlier=earlier))
            ranks.on_all(job.prepare)
            self._has_restored = True
            if total is not None and ranks.rank == 0:
                job.warn_about_state_dicts()
            step: int | None = None
            if newest := self._store.load_newest(job.sharded_tensors()):
                stored, data = newest
                self._load_into(job, data, stored.path)
                self._announce_resume(step := stored.step, stored.path, total)
                if data.get(layout.HEADER, {}).get("in_plain_loader"):
                    self._warn_about_plain_loader("this resume is not exact")
                self._was_finite = data.get(layout.HEADER, {}).get("finite", True)
                if not self._was_finite:
                    self._warn_not_finite(step, "restored")
            elif self._start_from is not None:
                step = self._load_start(job, self._start_from, total)
            else:
                ranks.on_first(self._warn_about_other_checkpoints)
            ranks.on_all(job.track_current_epochs)
            return step

    def _load_into(self, job: JobState, data: dict[str, Any], source: str) -> None:
        ranks = self._store.ranks
        missing = ranks.on_all(lambda: job.missing_keys(data, source, new_keys=self._new_keys))
        try:
            ranks.on_all(lambda: job.restore(data, rank=ranks.rank, ranks=ranks.size))
        except Exception as error:
            if hasattr(error, "add_note"):
                error.add_note(f"torchward was restoring {printable(source)}")
            raise
        for key in missing:
            self._notify_once(f"{describe((key,))} is new: {source} does not have it")
            if isinstance(self._new_keys, Mapping):
                ranks.on_all(self._new_keys[key])

    def _load_start(self, job: JobState, start: str | Callable[[], int | None], total: int | None) -> int:
        ranks = self._store.ranks
        if callable(start):
            done, source = ranks.on_all(start), "start_from"
        else:
            data = reading.read(ranks.on_first(lambda: locations.entry(start)), job.sharded_tensors(), ranks)
            done, source = data.get(layout.HEADER, data).get("step"), start
            self._load_into(job, job.select_own_keys(data), source)
        step = _require_int(f"The step from {source}", 0 if done is None else done, minimum=0)
        self._announce_resume(step, source, total)
        return step

    def _announce_resume(self, step: int, source: str, total: int | None) -> None:
        if total is None or step < total:
            self._notify_once(f"resumed from step {step} ({source})")
        else:
            self._notify_once(
                f"already finished: restored step {step} ({source}), and total is {total}, so no step will run. "
                "To train further, raise total. To start over or to try other settings, use another folder."
            )

    def _warn_about_other_checkpoints(self) -> None:
        try:
            others = formats.newest_first(self._store.folder)
        except (OSError, ValueError) as error:
            debug("cannot look for other checkpoints in %s: %s", self._store.folder, error)
            return
        if others:
            notify(
                f"starting from step 1, although {self._store.folder} holds checkpoints that Checkpoints did not save, "
                f"such as {others[0].name}. To continue from that one, pass start_from={others[0].path!r}."
            )

    def _warn_about_plain_loader(self, consequence: str) -> None:
        if not self._has_warned_of_loader:
            self._has_warned_of_loader = True
            self._notify_once(
                f"{consequence}: a DataLoader that is not in state was in the middle of an epoch, and starts afresh. "
                "Put a torchdata StatefulDataLoader in state instead, or use `torchward run --resume`."
            )

    def _warn_about_later_steps(self, step: int) -> None:
        if later := [stored for stored in layout.list_steps(self._store.folder) if stored.step > step]:
            notify(
                f"saving step {step} without a restore, although {later[0].path} exists. A restore would load that "
                "one. Call restore() first, or use another folder."
            )

    def _warn_not_finite(self, step: int, action: str) -> None:
        if self._store.ranks.rank == 0:
            advice = ""
            with suppress(OSError):
                if finite := self._store.newest_finite():
                    advice = f" {finite.path} is finite, and is kept. To resume from it, move the later ones away."
            notify(f"the parameters {action} at step {step} are not finite: they hold NaN or infinity.{advice}")

    def _notify_once(self, message: str) -> None:
        if self._store.ranks.rank == 0:
            notify(message)

    def _exit_if_signalled(self, saved_step: int) -> None:
        number, _ = self._poll_ranks(save_is_due=False)
        if number:
            self._store.wait()
            self._notify_once(notes.saved_and_exiting(saved_step, signal.Signals(number).name))
            self._job_knows_of_signal = True
            raise exit_for(number)

    def _abandon_save_after_second_ctrl_c(self) -> None:
        """End a script that would otherwise wait for a slow save. The previous checkpoint stands."""
        is_interactive = hasattr(sys, "ps1") or "ipykernel" in sys.modules
        if self._signals.ctrl_c_count > 1 and not (is_interactive or self._store.is_idle(_SECONDS_AFTER_SECOND_CTRL_C)):
            notify("stopping on the second Ctrl-C; the save in progress is abandoned")
            with suppress(OSError, ValueError, AttributeError):
                sys.stdout.flush()
            os._exit(128 + signal.SIGINT)

    def _poll_ranks(self, *, save_is_due: bool) -> tuple[int, bool]:
        """Return the signal that any rank has received, or 0, and whether any rank's clock says to save."""
        self._signals.note_step()
        number, due, failed = self._store.ranks.max(self._signals.received or 0, save_is_due, self._store.has_failed())
        if number:
            self._signals.received = number
        if failed:
            self._store.wait()
        return number, bool(due)

    def _collect_metrics(self, state: StateDict, metrics: Mapping[str, SupportsFloat]) -> dict[str, float]:
        found = {name: state[name] for name in self._retention.metric_names if name in state} | dict(metrics)
        return {str(name): float(value) for name, value in found.items() if value is not None}


def _require_int(name: str, value: Any, *, minimum: int) -> int:
    with suppress(TypeError):
        if not isinstance(value, bool) and (number := operator.index(value)) >= minimum:
            return number
    raise ValueError(f"{name} must be a whole number, {minimum} or more, not {value!r}.")
