"""What the job's processes have told `run` during one attempt."""

import time
from collections import Counter
from dataclasses import dataclass, field

from torchward.findings import Finding
from torchward.record import events
from torchward.supervisor.listener import Peer
from torchward.supervisor.stopping import StopFacts

MOST_FINDINGS = 1000
MOST_SAVES = 200
LONGEST_DYING_SECONDS = 120.0  # From an exception to the end of its process: handlers, uploads, workers to join.
LONGEST_STACK = 5000  # Lines, of all the threads of one process.


@dataclass(eq=False)
class SaveInProgress:
    """A save in progress. It is `stalled` while it waits for space."""

    peer: Peer
    path: str
    stalled: bool = False


@dataclass(frozen=True)
class FinishedSave:
    """`started` and `ended` are on the monotonic clock."""

    peer: Peer
    path: str
    size: int
    started: float
    ended: float


@dataclass
class JobFault:
    """A failed save of `path`, or something else that went wrong. It is `outlived` if its process went on."""

    peer: Peer
    finding: Finding | None
    path: str | None
    at: float = field(default_factory=time.monotonic)
    outlived: bool = False


@dataclass
class Observations:
    peers: set[Peer] = field(default_factory=set)
    training: set[Peer] = field(default_factory=set)  # Under `--resume`, those that answer a signal with a snapshot.
    signalled_at: dict[Peer, float] = field(default_factory=dict)  # When each of them last had one.
    stopping: StopFacts = field(default_factory=StopFacts)
    steps: dict[Peer, events.Steps] = field(default_factory=dict)  # The latest of each live process.
    saves: list[SaveInProgress] = field(default_factory=list)
    finished: list[FinishedSave] = field(default_factory=list)
    save_counts: Counter[str] = field(default_factory=Counter)
    interrupted: list[str] = field(default_factory=list)  # The saves whose processes died.
    faults: list[JobFault] = field(default_factory=list)
    forks: list[Finding] = field(default_factory=list)
    stack_signals: dict[Peer, int] = field(default_factory=dict)
    stacks: dict[Peer, list[str]] = field(default_factory=dict)

    @property
    def failed_saves(self) -> list[JobFault]:
        """Those that their process has not made up for, by saving to the same path."""
        return [fault for fault in self.faults if fault.path is not None]

    def take(self, peer: Peer, event: events.JobEvent) -> None:
        self.stopping.take(peer, event)
        match event:
            case events.Hello():
                self.peers.add(peer)
            case events.Disconnected():
                self.peers.discard(peer)
                self.training.discard(peer)
                self.steps.pop(peer, None)
                self.stack_signals.pop(peer, None)
                self.interrupted += [save.path for save in self.saves if save.peer is peer]
                self.saves = [save for save in self.saves if save.peer is not peer]
                for fault in self.faults:
                    fault.outlived |= fault.peer is peer and time.monotonic() - fault.at > LONGEST_DYING_SECONDS
            case events.Steps():
                self.steps[peer] = event
            case events.LoopFound():
                self.training.add(peer)
            case events.StopSignalSeen():
                self.signalled_at[peer] = time.monotonic()
            case events.StackSignal(number):
                self.stack_signals[peer] = number
            case events.StackLine(text) if peer in self.stacks and len(self.stacks[peer]) < LONGEST_STACK:
                self.stacks[peer].append(text)
            case events.SaveStarted(path):
                self.saves.append(SaveInProgress(peer, path))
            case events.SaveFinished(path, size, seconds):
                self._end_save(peer, path)
                now = time.monotonic()
                if path in self.save_counts or len(self.save_counts) < MOST_FINDINGS:
                    self.save_counts[path] += 1
                self.finished = [*self.finished[-MOST_SAVES:], FinishedSave(peer, path, size, now - seconds, now)]
                self.faults = [fault for fault in self.faults if (fault.peer, fault.path) != (peer, path)]
                for fault in self.faults:
                    fault.outlived |= fault.peer is peer
            case events.SaveFailed(path, finding):
                self._end_save(peer, path)
                self.faults = [*self.faults, JobFault(peer, finding, path)][-MOST_FINDINGS:]
            case events.SaveWaiting(waiting):
                for save in self.saves:
                    if save.peer is peer:
                        save.stalled = waiting
            case events.FaultSeen(finding):
                self.faults = [*self.faults, JobFault(peer, finding, None)][-MOST_FINDINGS:]
            case events.LoadRecovered():
                for fault in self.faults:
                    fault.outlived |= fault.peer is peer and fault.path is None
            case events.UnsafeFork(finding) if finding not in self.forks:
                self.forks = [*self.forks, finding][-MOST_FINDINGS:]

    def _end_save(self, peer: Peer, path: str) -> None:
        if ended := next((save for save in self.saves if save.peer is peer and save.path == path), None):
            self.saves.remove(ended)
