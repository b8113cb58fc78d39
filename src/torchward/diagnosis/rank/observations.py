"""What `run` observed during one attempt, as input to the ranker. Nothing here decides anything."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from torchward.causes.situation import StopReason
from torchward.findings import Finding
from torchward.record.gauges import Reading

NEARLY_FULL = 0.9
"""Memory use from this share of a limit upward can explain a kill."""


@dataclass(frozen=True)
class GuardReport:
    """A failure that the guard diagnosed inside the job.

    `save_path` is set if it was a failed save. `recovered` means that the process is known to have continued.
    """

    finding: Finding
    rank: int | None = None
    save_path: str | None = None
    recovered: bool = False


class StopSignal(NamedTuple):
    """A signal that asks a job to stop. `seen_by` says whether `run` got it, the job died of it, or it exited 128+N."""

    name: str
    seen_by: Literal["run", "job", "exit-code"]
    reason: StopReason | None = None


class ProcessMemory(NamedTuple):
    """A process of the job, and its resident memory in bytes when last sampled."""

    pid: int
    name: str
    resident: int

    def __str__(self) -> str:
        return f"{self.name} (pid {self.pid})"


@dataclass(frozen=True)
class CountedKill:
    """An OOM kill that the kernel counted at the time when the job's processes in `gone` ended.

    `in_cgroup` means that the job's own cgroup counted it, which rules out other containers. `gone` leaves out a main
    process that exited by itself. It is empty if the victim was never sampled, or was not the job's.
    """

    seconds_before_end: float
    in_cgroup: bool
    gone: tuple[ProcessMemory, ...]
    peak: Reading | None
    main: int | None = None  # The pid of the job's main process, if that died of SIGKILL at that time.
    is_matched: bool = True  # Whether a process of the job ended then.


@dataclass(frozen=True)
class MemoryFacts:
    """The state of memory when the attempt ended."""

    kill: CountedKill | None
    counts_kills: bool  # Whether this kernel reports a count of OOM kills.
    any_recent_kill: bool  # Whether that count rose recently, possibly for another job.
    fullest: Reading | None  # The reading from the last minute that came closest to a limit.
    processes: tuple[ProcessMemory, ...] = ()
    limit_file: str | None = None  # The cgroup file that sets that limit.


@dataclass(frozen=True)
class RunObservations:
    """Everything that `run` knows about an attempt apart from its log."""

    exit_code: int
    stop: StopSignal | None = None
    interrupted: bool = False  # Whether a person stopped the job from the keyboard.
    hang: Finding | None = None  # The finding for a job that `run` ended because it made no progress.
    verdict: Finding | None = None  # What the ranks' collectives and endings show of any other failure.
    reports: tuple[GuardReport, ...] = ()  # The guard's reports, oldest first.
    fork_hazards: tuple[Finding, ...] = ()  # Findings for what was unsafe when a process forked. Most do no harm.
    memory: MemoryFacts | None = None  # None if memory was not measured, or if `run` itself killed the job.

    @property
    def got_sigkill(self) -> bool:
        return self.exit_code in (137, -9)

    @property
    def ended_by_signal(self) -> bool:
        return self.exit_code < 0 or 128 < self.exit_code < 160
