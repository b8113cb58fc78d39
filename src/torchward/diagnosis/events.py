"""The types that the stages of a diagnosis pass to each other."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple

from torchward import causes
from torchward.causes import Platform, Trait
from torchward.causes.signs import Fact, Priority, Sign
from torchward.findings import Confidence, Finding

if TYPE_CHECKING:
    from torchward.diagnosis.ranks.state import RankState

Impact = Literal["fatal", "unknown", "caught", "minor"]
"""`fatal` ended a process. `caught` was printed by a handler. `minor` is a warning, or says that it was dealt with."""


class Frame(NamedTuple):
    """One frame of a traceback. `source` is its line of code, if the traceback shows it."""

    path: str
    line: int | None
    function: str
    source: str = ""

    def __str__(self) -> str:
        return self.path + f":{self.line}" * bool(self.line) + f", in {self.function}" * bool(self.function)

    @property
    def location(self) -> str:
        """`path:function` with forward slashes, which is what patterns for frames are matched against."""
        return f"{self.path}:{self.function}".replace("\\", "/")


class Timestamp(NamedTuple):
    """The time on a log line. glog's format, which torch uses, has no year."""

    year: int | None
    month: int
    day: int
    clock: str


class LogPosition(NamedTuple):
    """A place in one log, as the number of events and of lines of training progress that came before it."""

    order: int = 0
    progress: int = 0


class SignMatch(NamedTuple):
    """The cause that an event shows. `offset` is where the sign starts in the event's normalized text.

    `from_torchward` means that no sign was needed, because torchward diagnosed the failure when it happened.
    """

    cause: str
    sign: Sign
    offset: int = 0
    from_torchward: bool = False

    @classmethod
    def diagnosed(cls, cause: str, confidence: Confidence) -> "SignMatch":
        return cls(cause, Sign(confidence, (), (), (), (), (), Priority.ROOT), from_torchward=True)

    @property
    def alternatives(self) -> tuple[str, ...]:
        """The other causes that the sign does not rule out."""
        return () if self.sign.confidence == "certain" else self.sign.or_else


@dataclass(eq=False)
class FailureEvent:
    """An exception, a message from a library, shell, scheduler or kernel, or something that `run` observed."""

    source: str
    line: int
    position: LogPosition
    text: str  # The message, with its lines joined.
    impact: Impact = "unknown"
    rank: int | None = None
    time: Timestamp | None = None
    is_exception: bool = False
    lines: tuple[str, ...] = ()  # The lines of an exception's message as they were printed, including blank ones.
    frames: tuple[Frame, ...] = ()
    # The exceptions that were raised while handling one another, oldest first. They share this list.
    chain: list["FailureEvent"] = field(default_factory=list, repr=False)
    path: str | None = None  # The file that the error is about.
    sample: str | None = None  # A sentence that names the dataset sample that was being loaded.
    notes: tuple[str, ...] = ()  # The notes that the guard added to the exception.
    facts: tuple[Fact, ...] = ()  # What the parser knows of it from the lines around it.
    match: SignMatch | None = None
    is_secondary: bool = False  # Whether it only reports another error, as torchrun's `ChildFailedError` does.
    is_interrupt: bool = False
    finding: Finding | None = None  # The finding of the guard or the monitor, which knew more than the log shows.
    recovered: bool = False  # Whether the guard saw the process continue after this failure.

    @classmethod
    def observed(cls, finding: Finding) -> "FailureEvent":
        """Create an event for something that `run` observed and that is not in any log."""
        match = SignMatch.diagnosed(finding.cause, finding.confidence)
        return cls("", 0, LogPosition(), finding.summary, "fatal", match=match, finding=finding)

    @property
    def cause(self) -> str | None:
        """The cause that the event shows, if that is at least likely."""
        return self.match.cause if self.match and self.match.sign.confidence != "possible" else None

    @property
    def priority(self) -> Priority | None:
        return self.match.sign.priority if self.match and self.cause else None

    @property
    def is_certain(self) -> bool:
        return self.match is not None and self.match.sign.confidence == "certain"

    @property
    def is_bug(self) -> bool:
        """Whether this is an error in its own right that matches no cause."""
        return not self.is_secondary and self.match is None

    @property
    def is_handled(self) -> bool:
        """Whether a handler printed this, or it is a plain message. Either way, it did not end a process itself."""
        return self.impact == "caught" or (self.impact == "unknown" and not self.is_exception and not self.frames)

    def has(self, traits: Trait) -> bool:
        """Return whether the event's cause has any of `traits`."""
        return causes.has(self.cause, traits)


class Log(NamedTuple):
    """One parsed log. `complete` is false if it repeated its errors too often for all of them to be counted."""

    events: tuple[FailureEvent, ...]
    lines: int
    progress: int
    last_success: LogPosition | None
    platforms: frozenset[Platform]
    complete: bool
    dump: "RankState | None" = None  # Set if the file is not a log but one rank's flight-recorder dump.
