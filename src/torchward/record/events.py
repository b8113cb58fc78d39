"""Every message that a job's processes send to `run`. Paths are absolute."""

import json
from contextlib import suppress
from dataclasses import dataclass, fields
from typing import Any, ClassVar, NamedTuple

from torchward.findings import Finding

TICK_SECONDS = 0.01
"""The unit of `RankSample.tick`, which counts from the Unix epoch."""

_BY_NAME: dict[str, type["JobEvent"]] = {}


@dataclass(eq=False, repr=False)
class JobEvent:
    """One line of JSON on the channel: `event` is the type's name, and the other keys are its fields.

    Events inherit `__eq__` and `__repr__`. Generating them for each would add to the start of `run` and of its job.
    """

    name: ClassVar[str]

    def __init_subclass__(cls, name: str) -> None:
        cls.name = name
        _BY_NAME[name] = cls

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(**{vars(self)})"

    def encode(self) -> bytes:
        return json.dumps({"event": self.name, **vars(self)}, default=Finding.to_dict).encode() + b"\n"


def decode(line: bytes) -> JobEvent | None:
    """Parse a line. A job may have another torchward, so unknown events give None and unknown keys are ignored."""
    if not line.startswith(b"{"):
        return StackLine(line.decode(errors="replace"))
    with suppress(ValueError, RecursionError, LookupError, TypeError):
        keys: dict[str, Any] = json.loads(line)
        if keys.get("finding"):
            keys["finding"] = Finding.from_dict(keys["finding"])
        kind = _BY_NAME[keys["event"]]
        return kind(**{field.name: keys[field.name] for field in fields(kind)})
    return None


@dataclass(eq=False, repr=False)
class Hello(JobEvent, name="hello"):
    """The first event of each connection."""

    token: str
    pid: int
    rank: int | None


@dataclass(eq=False, repr=False)
class Disconnected(JobEvent, name="closed"):
    """The process has ended. The listener makes this event itself."""


@dataclass(eq=False, repr=False)
class StackSignal(JobEvent, name="stacks"):
    """This signal makes the process write its stacks to the channel."""

    signal: int


@dataclass(eq=False, repr=False)
class StackLine(JobEvent, name="text"):
    """A line that `faulthandler` wrote. It travels as plain text."""

    text: str


@dataclass(eq=False, repr=False)
class Steps(JobEvent, name="steps"):
    """How far training has come. It is sent at the first step, then about once a second, before a save, and at exit.

    Attributes:
        step: The number of backward passes so far. Under `--resume`, it includes those of earlier launches.
        time: The Unix time at which the last of them began.
        seconds: The mean time of the steps since the previous event. None at the first step.
        loss: The latest loss that was given to `backward`, without a GradScaler's factor. None if it is not a finite
            number. On a GPU it may be a few steps old.
        non_finite_since: The step since which every loss has been NaN or infinite, once that has lasted.
    """

    step: int
    time: float
    seconds: float | None
    loss: float | None
    non_finite_since: int | None
    rank: int | None


@dataclass(eq=False, repr=False)
class StepsEnded(JobEvent, name="steps-ended"):
    """The process is exiting, and has reported all its steps. One that is killed does not send this."""


@dataclass(eq=False, repr=False)
class Position(JobEvent, name="position"):
    """Where the main thread is. It is sent once a second while no step is taken.

    Attributes:
        frames: The path, line and function of each frame, outermost first.
        is_blocked: Whether the thread has been in one native call since the previous look.
        threads: The kernel's ids of the process's other Python threads.
    """

    frames: list[tuple[str, int, str]]
    is_blocked: bool
    uses_cuda: bool
    threads: list[int]


@dataclass(eq=False, repr=False)
class Joined(JobEvent, name="joined"):
    """The process is a rank. It is sent again when its process groups change.

    Attributes:
        job: A random name that all the ranks have agreed on, if their store allows that.
        groups: The ranks in each of its process groups, by the group's name. Groups of all ranks are left out.
    """

    rank: int
    world_size: int
    job: str | None
    groups: dict[str, list[int]]


class RankSample(NamedTuple):
    """A look at a rank's main thread. All ranks look at the same moments, which `tick` numbers.

    Attributes:
        late: How many seconds after that moment the look was over.
        place: `FILE:LINE` in the user's own code.
        doing: `data`, `collective` or `compute`.
        counts: How many collectives the rank has entered, in each process group.
        innermost: The path and line of the innermost frame, if the process uses CUDA.
    """

    tick: int
    late: float
    step: int
    place: str
    doing: str
    counts: dict[str, int]
    innermost: tuple[str, int] | None


@dataclass(eq=False, repr=False)
class RankSamples(JobEvent, name="rank-samples"):
    """A second's samples, and the shares of it in which the main thread ran, and in which it waited for a core."""

    samples: list[RankSample]
    running: float
    delayed: float


@dataclass(eq=False, repr=False)
class Collectives(JobEvent, name="collectives"):
    """The last entries of torch's flight recorder. They hold until the rank enters another collective."""

    entries: list[dict[str, Any]]


@dataclass(eq=False, repr=False)
class Left(JobEvent, name="left"):
    """At this Unix time the rank began to exit or destroyed its process group, maybe because of an exception.

    `count` is the number of collectives, sends and receives that it had entered in that group.
    """

    time: float
    failed: bool
    count: int | None


@dataclass(eq=False, repr=False)
class Printed(JobEvent, name="printed"):
    """Lines that the job wrote to `sys.stdout`."""

    text: str


@dataclass(eq=False, repr=False)
class LoadFinished(JobEvent, name="load-finished"):
    """`torch.load` has read this file, or an unnamed stream."""

    path: str | None


@dataclass(eq=False, repr=False)
class SaveStarted(JobEvent, name="save-started"):
    """The job is not hung, and a signal should let it finish."""

    path: str


@dataclass(eq=False, repr=False)
class SaveWaiting(JobEvent, name="save-waiting"):
    """While a save waits for space, a signal need not wait for the save."""

    waiting: bool


@dataclass(eq=False, repr=False)
class SaveFinished(JobEvent, name="save-finished"):
    """A checkpoint is complete. The files of a folder are reported as one."""

    path: str
    bytes: int
    seconds: float


@dataclass(eq=False, repr=False)
class SaveFailed(JobEvent, name="save-failed"):
    """If the job now fails, this may be why."""

    path: str
    finding: Finding | None


@dataclass(eq=False, repr=False)
class Trouble(JobEvent, name="trouble"):
    """The job goes on, or waits, but its owner should be notified."""

    finding: Finding


@dataclass(eq=False, repr=False)
class FaultSeen(JobEvent, name="finding"):
    """A damaged file or a bad sample. It counts if the job fails."""

    finding: Finding


@dataclass(eq=False, repr=False)
class LoadRecovered(JobEvent, name="load-recovered"):
    """A load has succeeded after an earlier one of this process failed."""


@dataclass(eq=False, repr=False)
class UnsafeFork(JobEvent, name="fork"):
    """It counts only if a worker then dies."""

    finding: Finding


@dataclass(eq=False, repr=False)
class EarlierCheckpointRead(JobEvent, name="checkpoint-read"):
    """A restarted job has opened a checkpoint of an earlier attempt."""


@dataclass(eq=False, repr=False)
class EarlierCheckpointKept(JobEvent, name="checkpoint-kept"):
    """A restarted job was about to destroy the earlier checkpoint `path`, which is now also at `copy`."""

    path: str
    copy: str


@dataclass(eq=False, repr=False)
class Notice(JobEvent, name="notice"):
    """`run` prints it once, however many processes send it."""

    text: str


@dataclass(eq=False, repr=False)
class LoopFound(JobEvent, name="loop-found"):
    """Under `--resume`, this process now answers a stop signal with a snapshot. `where` is `FILE:LINE`."""

    where: str


@dataclass(eq=False, repr=False)
class SnapshotsUnavailable(JobEvent, name="snapshots-unavailable"):
    """The job goes on without snapshots. `reason` is a clause, such as "the loop is not in the main thread"."""

    reason: str


@dataclass(eq=False, repr=False)
class UnsavedState(JobEvent, name="unsaved-state"):
    """The loop changes these values, and a snapshot cannot hold them. Each is like `env (a gym.Env, train.py)`."""

    values: list[str]


@dataclass(eq=False, repr=False)
class StopSignalSeen(JobEvent, name="stop-signal"):
    """The job was asked to stop, perhaps without `run` being told. If it now exits 0, it has not finished."""

    signal: int


@dataclass(eq=False, repr=False)
class StopSignalOutlived(JobEvent, name="stop-signal-outlived"):
    """The script's own handler has had the signal, and the training has gone on."""


@dataclass(eq=False, repr=False)
class SavesOnRequest(JobEvent, name="saves-on-request"):
    """Whether a stop signal would now make this process save, as it does in the loop of `--resume` or `Checkpoints`.

    Attributes:
        wait_seconds: The longest that such a signal would have waited for a step to end.
        rank: Its rank among the `ranks` that save together.
    """

    active: bool
    wait_seconds: float
    rank: int
    ranks: int


@dataclass(eq=False, repr=False)
class StepSaved(JobEvent, name="step-saved"):
    """`--resume` or `Checkpoints` has made a step durable. `is_progress` if no earlier start had got as far."""

    step: int
    seconds: float
    is_progress: bool


@dataclass(eq=False, repr=False)
class LauncherWaiting(JobEvent, name="launcher-waiting"):
    """torchrun has passed a signal on to the ranks `pids`. Without the guard it would kill them after `seconds`."""

    pids: list[int]
    seconds: float


@dataclass(eq=False, repr=False)
class SnapshotSaved(JobEvent, name="snapshot-saved"):
    """A snapshot is complete on every rank.

    Attributes:
        position: Such as `epoch 7, batch 1,440`. It may be empty.
        seconds: How long it took to write.
        paused_seconds: How long training stood still for it.
        signal: The signal that it answers, or None if it was taken on the clock.
    """

    step: int
    position: str
    path: str
    bytes: int
    seconds: float
    paused_seconds: float
    signal: int | None


@dataclass(eq=False, repr=False)
class Resumed(JobEvent, name="resumed"):
    """The job continues from a snapshot.

    Attributes:
        verdict: `exact`, `close` or `unverified`.
        replayed: The number of steps that were compared.
        notes: Sentences for the user: how far the loss differs, which changes were accepted, which files were not
            rolled back.
    """

    step: int
    position: str
    verdict: str
    replayed: int
    notes: list[str]


@dataclass(eq=False, repr=False)
class ResumeRefused(JobEvent, name="resume-refused"):
    """The job has changed nothing, and exits with 125.

    Attributes:
        reason: A clause, such as "the source has changed".
        differences: One line for each thing that differs.
        path: The snapshot, which holds the weights.
        weights: The keys that lead from `torch.load(path)` to each model's `state_dict`.
        can_accept: Whether `--accept-changes` would continue.
    """

    step: int | None
    reason: str
    differences: list[str]
    path: str | None
    weights: list[list[str]]
    can_accept: bool
