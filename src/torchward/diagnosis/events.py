"""What a log says happened."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from torchward.causes import Platform
from torchward.causes.signs import Sign, Standing
from torchward.diagnosis.frames import Frame

Fate = Literal["fatal", "unknown", "caught", "mild"]
"""`fatal` ended a process. `caught` was printed by a handler. `mild` is a warning, or says that it was dealt with."""


class Verdict(NamedTuple):
    """The cause that an event shows, at `offset` in its text. `stated` means that torchward printed it into the log."""

    cause: str
    sign: Sign
    offset: int = 0
    stated: bool = False


class Moment(NamedTuple):
    """A place in one log: how many events, and how many lines of training progress, had come by then."""

    order: int = 0
    progress: int = 0


@dataclass(eq=False)
class Event:
    """An exception with its frames, or a message from a library, a shell, a scheduler or the kernel.

    `echo` marks an error that only reports another. `chain` is shared by exceptions raised in handling one another.
    `sample` is the guard's sentence on the sample that was being loaded.
    """

    source: str
    line: int
    moment: Moment
    text: str
    fate: Fate = "unknown"
    rank: int | None = None
    time: str | None = None
    is_exception: bool = False
    frames: tuple[Frame, ...] = ()
    chain: list["Event"] = field(default_factory=list, repr=False)
    path: str | None = None
    sample: str | None = None
    verdict: Verdict | None = None
    echo: bool = False
    interrupt: bool = False

    @property
    def cause(self) -> str | None:
        """The cause that it shows, if that is better than a guess."""
        return self.verdict.cause if self.verdict and self.verdict.sign.confidence != "possible" else None

    @property
    def standing(self) -> Standing | None:
        return self.verdict.sign.standing if self.verdict and self.cause else None

    @property
    def is_bug(self) -> bool:
        """Whether it is an error in its own right that shows no cause of the catalogue."""
        return not self.echo and self.verdict is None


@dataclass(frozen=True)
class Log:
    """One source, read to its end. `complete` is false if its repeats were too many for all to be counted."""

    events: tuple[Event, ...]
    lines: int
    progress: int
    last_success: Moment | None
    platforms: frozenset[Platform]
    complete: bool
