"""Keeps the state of this node's ranks, from the events that they send."""

import re
import signal
import socket
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field

from torchward.diagnosis.events import Frame
from torchward.diagnosis.ranks.dumps import place_of, read_entries
from torchward.diagnosis.ranks.state import RankState
from torchward.host.procfs import read_text
from torchward.host.scheduled_job import scheduled_job
from torchward.record import events
from torchward.supervisor.listener import Peer
from torchward.supervisor.watch.progress import waits
from torchward.supervisor.watch.progress.stragglers import WINDOW, Sample

_EXIT_STATUS_FIELD = 49  # In /proc/PID/stat, counted from the field after the name.
_LAUNCHER_EXITS = re.compile(rb"exitcode\s*: (-?\d{1,3}) \(pid: (\d{1,9})\)")
_SPAWN_EXIT = re.compile(rb"process (\d{1,6}) terminated with (?:signal (SIG[A-Z]+)|exit code (\d{1,3}))")


@dataclass
class _Rank:
    state: RankState
    peer: Peer
    samples: deque[Sample] = field(default_factory=lambda: deque(maxlen=WINDOW))
    counts: dict[str, int] = field(default_factory=dict)


class LocalRanks:
    """The ranks that report to this `run`.

    Attributes:
        job: The name that the ranks of all nodes have agreed on.
        joined_at: When the last of them first reported, on the monotonic clock.
    """

    def __init__(self) -> None:
        self.job: str | None = None
        self.joined_at = 0.0
        self._host = job.node if (job := scheduled_job()) else socket.gethostname()
        self._ranks: dict[int, _Rank] = {}

    @property
    def states(self) -> list[RankState]:
        return [rank.state for rank in self._ranks.values()]

    @property
    def samples(self) -> dict[int, list[Sample]]:
        return {number: list(rank.samples) for number, rank in self._ranks.items()}

    @property
    def spans_nodes(self) -> bool:
        return any((state.world_size or 0) > len(self._ranks) for state in self.states)

    def is_in_collective(self, peer: Peer) -> bool:
        rank = self._of(peer)
        return bool(rank and any(each.is_pending for each in rank.state.collectives or ()))

    def take(self, peer: Peer, event: events.JobEvent) -> bool:
        """Return whether the event shows that a rank has entered another collective."""
        if isinstance(event, events.Joined):
            self._join(peer, event)
        if (rank := self._of(peer)) is None:
            return False
        state = rank.state
        match event:
            case events.Steps():
                state.step, state.frames = event.step, ()
            case events.Position() if state.ending is None:
                state.frames = [Frame(*frame) for frame in event.frames]
                state.place = place_of(state.frames)
            case events.RankSamples():
                return self._add_samples(rank, event)
            case events.Collectives(entries):
                with suppress(LookupError, TypeError, ValueError):
                    state.collectives = read_entries(entries)
            case events.Left(at, failed, count):
                state.count = count
                state.ending, state.ended_at, state.frames = "failed" if failed else "finished", at, ()
            case events.Disconnected():
                if state.ending is None:
                    state.ending, state.ended_at = "killed", time.time()
                _note_status(state, _exit_status(peer.pid))
        return False

    def read_launcher_log(self, tail: bytes) -> None:
        """Take the exit codes that torchrun or `mp.spawn` collected before `run` could see them."""
        statuses = {int(pid): int(status) for status, pid in _LAUNCHER_EXITS.findall(tail)}
        for index, name, code in _SPAWN_EXIT.findall(tail):
            for _, rank in sorted(self._ranks.items())[int(index) :][:1]:
                statuses[rank.peer.pid] = -getattr(signal, name.decode(), 0) if name else int(code)
        for state in self.states:
            if state.status is None:
                _note_status(state, statuses.get(state.pid or 0))

    def _of(self, peer: Peer) -> _Rank | None:
        rank = None if peer.rank is None else self._ranks.get(peer.rank)
        return rank if rank and rank.peer is peer else None

    def _join(self, peer: Peer, event: events.Joined) -> None:
        if event.job != self.job:  # The launcher has started the ranks again.
            self.job, self._ranks = event.job, {}
        peer.rank = event.rank
        if (rank := self._of(peer)) is None or rank.state.ending:
            state = RankState(event.rank, event.world_size, host=self._host, pid=peer.pid)
            rank = self._ranks[event.rank] = _Rank(state, peer)
            self.joined_at = time.monotonic()
        rank.state.groups = event.groups

    def _add_samples(self, rank: _Rank, event: events.RankSamples) -> bool:
        samples = []
        for tick, late, step, place, doing, counts, innermost in event.samples:
            # A host that waits for its GPU, to log the loss for example, is behind without keeping anyone waiting.
            is_waiting = innermost and waits.is_waiting_for_device([Frame(*innermost, "")], uses_cuda=True)
            doing = "collective" if is_waiting else doing
            samples.append(Sample(tick, late, step, place, doing, counts, event.running, event.delayed))
        if not samples or samples[-1].counts == rank.counts:
            return False
        rank.samples += samples
        rank.counts, rank.state.collectives = samples[-1].counts, None
        if not (rank.state.frames or rank.state.ending):
            rank.state.place = samples[-1].place or None
        return True


def _note_status(state: RankState, status: int | None) -> None:
    """A rank that had finished may still be ended by its launcher, so a signal changes nothing."""
    state.status = status
    if status is not None and status >= 0 and state.ending in ("killed", "finished"):
        state.ending = "failed" if status else "finished"


def _exit_status(pid: int) -> int | None:
    """Linux shows how a process has ended until its parent collects it."""
    fields = read_text(f"/proc/{pid}/stat").rpartition(")")[2].split()
    exiting = 0x4  # PF_EXITING, in the flags.
    if len(fields) <= _EXIT_STATUS_FIELD or not int(fields[6]) & exiting:
        return None
    status = int(fields[_EXIT_STATUS_FIELD])
    return -(status & 0x7F) if status & 0x7F else status >> 8
