"""What a log says happened."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from torchward.causes import Platform
from torchward.causes.signs import Sign, Standing
from torchward.diagnosis.frames import Frame
from torchward.findings import Confidence

Fate = Literal["fatal", "unknown", "caught", "mild"]
"""`fatal` ended a process. `caught` was printed by a handler. `mild` is a warning, or says that it was dealt with."""


class Verdict(NamedTuple):
    """The cause that an event shows. `stated` means that torchward itself printed it into the log."""

    cause: str
    sign: Sign
    stated: bool = False

    @property
    def confidence(self) -> Confidence:
        return self.sign.confidence

    @property
    def standing(self) -> Standing:
        return self.sign.standing


@dataclass(eq=False)
class Event:
    """An exception with its frames, or a message from a library, a shell, a scheduler or the kernel.

    `progress` and `successes` count the log's training lines and its reports of success up to this event. `echo` marks
    an error that only reports another. `chain` is shared by exceptions that were raised in handling one another.
    """

    source: str
    line: int
    order: int
    text: str
    rank: int | None = None
    time: str | None = None
    is_exception: bool = False
    frames: tuple[Frame, ...] = ()
    fate: Fate = "unknown"
    progress: int = 0
    successes: int = 0
    last_loaded: str | None = None
    sample: str | None = None
    chain: list["Event"] = field(default_factory=list, repr=False)
    verdict: Verdict | None = None
    proof_at: int = 0
    echo: bool = False
    interrupt: bool = False


@dataclass(frozen=True)
class Log:
    """One source, read to its end. `complete` is false if repeats were too many for all to be counted."""

    events: tuple[Event, ...]
    lines: int
    progress: int
    successes: int
    platforms: frozenset[Platform]
    complete: bool
