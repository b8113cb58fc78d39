"""Works out how far a job got, how much of its training was lost, and what share of its time was of use."""

from dataclasses import dataclass
from itertools import zip_longest

from torchward.findings.text import natural_key
from torchward.findings.units import count, format_time
from torchward.record.limits import Entry
from torchward.record.reading.history import name_like
from torchward.render.report.job import Job
from torchward.render.report.times import clock


@dataclass(frozen=True)
class Work:
    """A job's training. A step is a backward pass. Steps and losses are None if the guard reported none.

    Attributes:
        saved: The snapshot or checkpoint that a continuation would start from, and `saved_step` its step.
        rescued: Whether that save found its disk full, and waits elsewhere to be moved back.
        lost_steps: Steps that were, or will have to be, done again, over all attempts. `lost_seconds` is their time.
        kept_seconds: The time in all other steps, without the pauses for saves.
        kept_share: That, as a fraction of the time for which the job ran.
        step_is_exact: False if `step` is a lower bound, and so for `saved_step_is_exact` and `lost_is_exact`. A process
            that is killed cannot report its last steps, and a script may continue from a save that was not recorded.
    """

    step: int | None = None
    loss: float | None = None
    non_finite_since: int | None = None
    saved: str | None = None
    saved_step: int | None = None
    rescued: bool = False
    lost_steps: int | None = None
    lost_seconds: float | None = None
    kept_seconds: float | None = None
    kept_share: float | None = None
    step_is_exact: bool = True
    saved_step_is_exact: bool = True
    lost_is_exact: bool = True


@dataclass
class _Attempt:
    """One attempt's `progress` entry. Its step `n` is the job's step `offset + n`."""

    offset: int
    progress: Entry
    was_killed: bool

    @property
    def steps(self) -> int:
        return int(self.progress["step"] - self.progress["first_step"] + 1)

    def steps_after(self, step: int) -> int:
        return max(0, min(self.steps, int(self.offset + self.progress["step"] - step)))


def work_of(job: Job) -> Work:
    """Go through the attempts. Each one discards the steps after the point from which it continued."""
    has_snapshots = bool(job.invocation.get("resume"))
    attempts: list[_Attempt] = []
    continued_from: list[int] = []
    saves: dict[str, int] = {}  # The job's step at each saved path, the newest last.
    is_counted = True  # Whether the steps before each attempt's first are known.
    for entries in _by_attempt(job):
        resumed = [e["step"] for e in entries if e["kind"] == "resume" and e["verdict"] != "refused" and e["step"]]
        offset, is_known = (0, True) if has_snapshots else _loaded_step(entries, saves)
        is_counted &= is_known
        progress = [entry for entry in entries if entry["kind"] == "progress"]
        is_catching_up = has_snapshots and saves and not resumed and all(e["kind"] != "snapshot" for e in entries)
        if progress and not is_catching_up:
            first_step = max(progress[-1]["first_step"], resumed[-1] + 1 if resumed else 0)
            is_over = any(entry["kind"] == "attempt-ended" for entry in entries)
            was_killed = any(e["kind"] == "cut-off" for e in entries) or (is_over and progress[-1].get("partial"))
            attempts.append(_Attempt(offset, progress[-1] | {"first_step": first_step}, bool(was_killed)))
            continued_from.append(offset + first_step - 1)
        if resumed:
            saves = {path: step for path, step in saves.items() if step <= resumed[-1]}
            saves = saves or {job.invocation.get("resume") or "": resumed[-1]}
        for entry in entries:
            if entry["kind"] == ("snapshot" if has_snapshots else "checkpoint"):
                saves.pop(entry["path"], None)
                saves[entry["path"]] = offset + _step_of(entry)
    saved, saved_step = next(reversed(saves.items()), (None, None))
    last_save = next((entry for entry in reversed(entries) if entry["kind"] in ("checkpoint", "save-failed")), {})
    if rescued := last_save.get("rescued") is True and not has_snapshots:
        saved, saved_step = last_save["path"], offset + _step_of(last_save)
    if not attempts:
        return Work(saved=saved, saved_step=saved_step or None, rescued=rescued, lost_seconds=_since_last_save(job))
    last = attempts[-1]
    step, since = last.offset + last.progress["step"], last.progress["non_finite_since"]
    kept_up_to = step if job.has_finished or job.state == "running" else saved_step or 0
    lost_steps, lost_seconds, seconds = 0, 0.0, 0.0
    for attempt, later in zip_longest(reversed(attempts), [kept_up_to, *reversed(continued_from[1:])]):
        kept_up_to = min(kept_up_to, later)
        lost = attempt.steps_after(kept_up_to)
        lost_steps += lost
        lost_seconds += attempt.progress["seconds"] * lost / max(1, attempt.steps)
        seconds += attempt.progress["seconds"] + attempt.progress["earlier_seconds"]
    kept = round(seconds - lost_seconds, 3)
    share = round(min(1.0, kept / max(job.ended - job.started, 0.001)), 4)
    loss, since = last.progress["loss"], since and last.offset + since
    killed = [attempt for attempt in attempts if attempt.was_killed and not (attempt is last and job.has_finished)]
    exact = is_counted and not last.was_killed, is_counted, not killed
    return Work(step, loss, since, saved, saved_step, rescued, lost_steps, round(lost_seconds, 3), kept, share, *exact)


def facts(job: Job, work: Work) -> list[tuple[str, str]]:
    """Word `work`, as labels and their texts."""
    found = []
    if work.step is not None:
        loss = "" if work.loss is None else f", loss {work.loss:.5g}"
        loss = f", loss not finite since step {work.non_finite_since:,}" if work.non_finite_since else loss
        found.append(("Last step", f"{'' if work.step_is_exact else 'at least '}{work.step:,}{loss}"))
    if work.saved:
        at = f", at step {work.saved_step:,}" if work.saved_step and work.saved_step_is_exact else ""
        found.append(("Last save", f"{job.relative(work.saved)}{at}{' (rescued)' if work.rescued else ''}"))
    if work.lost_steps:
        lost = f"{count(work.lost_steps, 'step')}, {format_time(work.lost_seconds or 0)}"
        found.append(("Work lost", lost if work.lost_is_exact else f"at least {lost}"))
    elif work.lost_steps == 0:
        found.append(("Work lost", "none" if work.lost_is_exact else "none that was recorded"))
    elif work.lost_seconds is not None:
        found.append(("Work lost", f"the {format_time(work.lost_seconds)} since the last save"))
    if work.kept_seconds is not None:
        kept = f"{clock(work.kept_seconds)} of training in {clock(job.ended - job.started)}"
        found.append(("Time kept", f"{work.kept_share:.0%}: {kept}"))
    return found


def _step_of(save: Entry) -> int:
    return step if type(step := save.get("step")) is int else 0


def _by_attempt(job: Job) -> list[list[Entry]]:
    groups: list[list[Entry]] = [[]]
    for entry in job.entries:
        if entry["kind"] == "attempt-started":
            groups.append([])
        groups[-1].append(entry)
    return groups


def _loaded_step(entries: list[Entry], saves: dict[str, int]) -> tuple[int, bool]:
    """Return the step of the save that an attempt has loaded, and whether that is known rather than a lower bound."""
    loaded = [entry["path"] for entry in entries if entry["kind"] == "loaded"]
    own = [*saves, *(entry["path"] for entry in entries if entry["kind"] == "checkpoint")]
    names = {name for path in loaded if path for save in own if (name := name_like(path, save))}
    if known := [saves[name] for name in names if name in saves]:
        return max(known), True
    if names:
        newest = max(names, key=natural_key)
        earlier = (save for save in saves if name_like(newest, save) and natural_key(save) < natural_key(newest))
        return max((saves[save] for save in earlier), default=0), False
    return next(reversed(saves.values()), 0) if None in loaded else 0, True  # A load without a name is of the newest.


def _since_last_save(job: Job) -> float | None:
    saves = [entry for entry in job.entries if entry["kind"] == "checkpoint" or entry.get("rescued") is True]
    is_over = job.state != "running" and not job.has_finished
    return round(max(0.0, job.ended - saves[-1]["time"]), 3) if saves and is_over else None
