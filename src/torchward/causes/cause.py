"""The `Cause` type. Other packages read a cause's traits; they never list or compare cause ids."""

from collections.abc import Callable, Iterable, Mapping
from enum import Flag, auto
from typing import Literal, NamedTuple

from torchward.causes.signs import Sign
from torchward.causes.situation import Platform, Situation
from torchward.findings import Fix

Resource = Literal["disk", "inodes", "shm", "descriptors", "cgroup-memory", "machine-memory", "address-space", "gpu"]
"""The names of the measurements in `record.gauges`."""

Inspection = Literal["file", "checkpoint", "disk", "folder", "shared-memory", "memory", "descriptors", "threads"]
"""`checkpoint` is the file in the error, or its folder if that file is missing."""


class Trait(Flag):
    """How a cause behaves. The ranker uses traits to tell a root cause from its consequences."""

    NONE = 0
    FAILED_WRITE = auto()
    """A write failed partway, so the file may be incomplete."""
    REFUSED_WRITE = auto()
    """A write was refused, so the file does not exist."""
    DAMAGED_FILE = auto()
    """A file could not be read because of its contents."""
    WRONG_FORMAT = auto()
    """A file is not in the format that its loader expects."""
    SINGLE_FILE = auto()
    """It concerns one file, which a program can often do without."""
    BREAKS_PROCESS = auto()
    """A resource is gone, so a program that catches the error can fail later in almost any way."""
    FAILED_ALLOCATION = auto()
    """An allocation raised an error, which training loops often catch to skip a batch."""
    STOP_REQUEST = auto()
    """A scheduler or a person asked the job to stop."""
    MEMORY_KILL = auto()
    """A process was killed for its memory use. The kernel's counters can confirm or refute this."""
    FORK_HAZARD = auto()
    """The parent process was in a state that is unsafe to fork."""
    LOST_PEER = auto()
    """Another rank went away. Any failure of that rank causes this, even an ordinary bug."""
    RANK_TIMEOUT = auto()
    """Ranks timed out while they waited for another rank."""
    DEAD_WORKER = auto()
    """A child process died without raising a Python exception."""
    STALL = auto()
    """The job stopped making progress."""
    SETUP = auto()
    """The installation or a service is at fault. Libraries often report that and do without, so a mere message
    explains a later error only if that one follows this cause or matches its `later_errors`."""

    SYMPTOM = LOST_PEER | RANK_TIMEOUT | DEAD_WORKER | STALL
    """How a failure in one process looks from the job's other processes."""


class Cause(NamedTuple):
    """Everything that torchward knows about one cause of failure.

    Attributes:
        id: The name that users see. The module has the same name, with underscores.
        summary: One sentence that says what happened.
        explanation: A paragraph for `torchward causes` and docs/causes.md.
        signs: How the cause shows in a log.
        fixes: Returns what to do, best first.
        restart_helps: Whether `run --restarts` should start the job again.
        traits: How the cause behaves.
        follows: Causes, by id or by trait, of which this one is only a consequence when a log shows both.
        explains: The inverse of `follows`, so that a new cause can outrank an existing one without editing it.
        looks_like: Causes that give exactly the same error. Only a look at the machine can tell them from this one.
        means_on: For a platform on which this cause cannot occur, the cause that its signs show there.
        later_errors: A regular expression for the errors that a program runs into if it catches this failure and
            continues. By default those are only errors about a missing or empty result.
        errnos: The `errno` values of a failed save that mean this cause.
        runs_out_of: The resources whose measurements `torchward report` highlights.
        inspect: What `explain --inspect` looks at to confirm the cause.
        load_caveat: A few words for the table of `torchward check`, when an intact file has this warning.
        details: Returns sentences that interpret the numbers and names in the error message.
        confirm: Returns the step that settles the diagnosis when a sign fits other causes too.
    """

    id: str
    summary: str
    explanation: str
    signs: tuple[Sign, ...]
    fixes: Callable[[Situation], Iterable[Fix]]
    restart_helps: bool = False
    traits: Trait = Trait.NONE
    follows: tuple[str | Trait, ...] = ()
    explains: tuple[str, ...] = ()
    looks_like: tuple[str, ...] = ()
    means_on: Mapping[Platform, str] = {}
    later_errors: str | None = None
    errnos: tuple[int, ...] = ()
    runs_out_of: tuple[Resource, ...] = ()
    inspect: Inspection | None = None
    load_caveat: str | None = None
    details: Callable[[Situation], Iterable[str]] | None = None
    confirm: Callable[[Situation], Fix] | None = None
