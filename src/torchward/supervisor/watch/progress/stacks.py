"""Collects and formats the stacks of a hung job. Processes that wait at the same place are shown as one group."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import psutil

from torchward.diagnosis.parse.frames import parse_frame
from torchward.diagnosis.ranks.dumps import place_of
from torchward.diagnosis.ranks.state import RankState, rank_list
from torchward.findings import Evidence, printable
from torchward.findings.units import count
from torchward.supervisor.listener import Peer
from torchward.supervisor.process import process_tree

_THREAD = re.compile(r"(?:Current thread|Thread) 0x")
_LIBRARY = re.compile(r'[/\\](?:site-packages|dist-packages|torchward|lib[/\\]python[\d.]+t?|Lib)[/\\]|"<')
_MOST_PIDS, _MOST_EVIDENCE = 4, 8


@dataclass(frozen=True)
class Stack:
    """One process's stacks as `faulthandler` wrote them. `lines` is empty if it is not guarded or did not answer."""

    pid: int
    rank: int | None
    name: str
    lines: Sequence[str]

    @property
    def is_worker(self) -> bool:
        return any(line.endswith(" in _worker_loop") for line in self.lines)

    @property
    def frames(self) -> tuple[str, ...]:
        """The main thread's frames, outermost first. `faulthandler` lists that thread last, innermost frame first."""
        tail = itertools.takewhile(lambda line: not _THREAD.match(line), reversed(self.lines))
        return tuple(line.strip() for line in tail if line.startswith("  "))


def request(processes: Iterable[psutil.Process], signals: Mapping[Peer, int]) -> dict[Peer, list[str]]:
    """Signal each process that can dump its stacks. Returns an empty list for each, to collect the dump's lines."""
    by_pid = {process.pid: process for process in processes}
    asked = [peer for peer in signals if peer.pid in by_pid]
    for peer in asked:
        process_tree.send([by_pid[peer.pid]], signals[peer])
    return {peer: [] for peer in asked}


def collect(processes: Iterable[psutil.Process], answers: Mapping[Peer, Sequence[str]]) -> list[Stack]:
    peers = {peer.pid: peer for peer in answers}
    stacks = []
    for process in processes:
        peer = peers.get(process.pid)
        with suppress(psutil.Error):
            name = process.name() + (", stopped" if process.status() == psutil.STATUS_STOPPED else "")
            stacks.append(Stack(process.pid, peer.rank if peer else None, name, answers[peer] if peer else ()))
    return stacks


def of_frames(pid: int, rank: int | None, frames: Sequence[Sequence[object]]) -> Stack:
    """Make a stack of a main thread's frames, which are outermost first."""
    lines = [f'  File "{path}", line {line} in {function}' for path, line, function, *_ in reversed(frames)]
    return Stack(pid, rank, "python", ["Thread 0x0 (most recent call first):", *lines])


def of_rank(state: RankState) -> Stack:
    return of_frames(state.pid or 0, state.rank, state.frames)


def _grouped(stacks: Iterable[Stack]) -> list[list[Stack]]:
    """Group equal stacks. Ranks come first, smallest group first, since the others usually wait for the odd one out."""
    groups: dict[object, list[Stack]] = {}
    for stack in stacks:
        groups.setdefault((stack.frames or stack.name, stack.rank is None, stack.is_worker), []).append(stack)
    return sorted(groups.values(), key=lambda g: (not g[0].frames, g[0].is_worker, g[0].rank is None, len(g)))


def _title(group: Sequence[Stack]) -> str:
    pids = ", ".join(str(stack.pid) for stack in group[:_MOST_PIDS]) + (", ..." if len(group) > _MOST_PIDS else "")
    ranks = [stack.rank for stack in group if stack.rank is not None]
    who = rank_list(ranks) if ranks else ""
    if group[0].is_worker:
        who = count(len(group), "worker") + (who and f" of {who}")
    return f"{who or group[0].name} (pid {pids})"


def as_text(stacks: Iterable[Stack]) -> str:
    """Format the main thread of each group, for the terminal."""
    lines = []
    for group in _grouped(stacks):
        if frames := group[0].frames:
            lines += [f"{_title(group)}, most recent call last:", *(f"  {frame}" for frame in frames)]
        else:
            lines.append(f"{_title(group)}: no Python stack")
    return "\n".join(map(printable, lines))


def in_full(stacks: Iterable[Stack]) -> str:
    """Format every thread of one process from each group, for the record."""
    return "\n\n".join("\n".join([_title(group), *group[0].lines]) for group in _grouped(stacks))


def evidence(stacks: Iterable[Stack]) -> Iterator[Evidence]:
    for group in _grouped(stacks)[:_MOST_EVIDENCE]:
        if frames := group[0].frames:
            own = next((frame for frame in reversed(frames) if not _LIBRARY.search(frame)), frames[-1])
            inside = "" if own == frames[-1] else f", inside {frames[-1].rpartition(' in ')[2]}"
            rank = group[0].rank if len(group) == 1 else None
            yield Evidence("stack", f"{_title(group)}: {own}{inside}", rank=rank)


def where(stacks: Iterable[Stack]) -> str:
    """Return a sentence that says at which line the odd one out is, or an empty one if no stack is known."""
    group = next(iter(_grouped(stacks)), None)
    frames = [found[0] for line in (group[0].frames if group else ()) if (found := parse_frame(line))]
    if not group or not (place := place_of(frames)):
        return ""
    ranks = {stack.rank for stack in group if stack.rank is not None}
    who = f"{rank_list(ranks).capitalize()} {'are' if len(ranks) > 1 else 'is'}" if ranks else "It is"
    loading = ", waiting for a DataLoader" if any(frame.path.endswith("dataloader.py") for frame in frames) else ""
    return f"{who} at {place}{loading}."
