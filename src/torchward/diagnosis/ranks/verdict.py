"""Name the rank that holds up the others, and the line that it is at."""

import re
import signal
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from torchward import causes
from torchward.causes import Situation, Trait
from torchward.diagnosis.ranks.state import Collective, RankState, rank_list
from torchward.diagnosis.report import Diagnosis
from torchward.findings import Confidence, Evidence, Finding

_MOST_EVIDENCE = 8
_MAY_MATCH = re.compile(r"backward|send|recv|a collective|init_process_group|new_group")
_SECONDS_TO_NOTICE_A_DEATH = 10.0  # torchrun kills a rank that outlives another only after 30 s.
_MOST_RANKS = 1 << 17

_Calls = Mapping[int, Mapping[int, Collective]]
"""The collectives of one process group: by rank, then by number."""


class Verdict(NamedTuple):
    """`culprits` are the ranks at fault, if that can be told."""

    cause: str
    summary: str
    culprits: Sequence[int] = ()
    confidence: Confidence = "certain"


class _Blocked(NamedTuple):
    """A collective that the ranks in `entered` are in or have given up on, and those in `missing` have not reached."""

    collective: Collective
    entered: list[int]
    missing: list[int]


def judge(states: Iterable[RankState], situation: Situation) -> Finding | None:
    """Return what the ranks of a stalled or failed job show, or None if they show nothing."""
    ranks = {state.rank: state for state in sorted(states, key=lambda state: state.rank)}
    if not ranks or (verdict := _Judge(ranks).verdict()) is None:
        return None
    return causes.finding(
        verdict.cause,
        verdict.summary[0].upper() + verdict.summary[1:] + ".",
        confidence=verdict.confidence,
        situation=replace(situation, message=verdict.summary),
        evidence=_evidence(ranks, verdict.culprits),
    )


def with_verdict(diagnosis: Diagnosis, verdict: Finding | None) -> Diagnosis:
    """Weigh the ranks' verdict against the log's. The log wins if it shows more than the waiting of other ranks."""
    if verdict is None or diagnosis.exception or diagnosis.interrupted:
        return diagnosis
    first = next((finding for finding in diagnosis.findings if finding.severity == "error"), None)
    is_death = causes.has(verdict.cause, Trait.LOST_PEER)
    if first is None:  # A rank that exits with a code of its own is no failure of the machine.
        is_own_exit = is_death and verdict.confidence != "certain"
        return diagnosis if is_own_exit else replace(diagnosis, findings=(verdict, *diagnosis.findings))
    others = [finding for finding in diagnosis.findings if finding is not first and finding.cause != verdict.cause]
    if first.cause == verdict.cause or causes.has(first.cause, Trait.LOST_PEER | Trait.RANK_TIMEOUT):
        # If the wait timed out, that stays the cause, with its advice on the timeout.
        timed_out = causes.has(verdict.cause, Trait.STALL) and causes.has(first.cause, Trait.RANK_TIMEOUT)
        if causes.has(verdict.cause, Trait.STALL) and not timed_out and first.cause != verdict.cause:
            return diagnosis
        base = first if timed_out else verdict
        first = replace(base, summary=verdict.summary, evidence=(*verdict.evidence, *first.evidence[:1]))
        others = [finding for finding in others if finding.confidence != "possible" or verdict.confidence != "certain"]
    elif is_death and causes.has(first.cause, Trait.MEMORY_KILL | Trait.STOP_REQUEST):
        first = replace(first, summary=f"{verdict.summary} {first.summary}")
    elif is_death:
        first = replace(first, details=(verdict.summary, *first.details))
    else:
        return diagnosis
    return replace(diagnosis, findings=(first, *others))


class _Judge:
    def __init__(self, ranks: Mapping[int, RankState]) -> None:
        self._ranks = ranks
        self._is_on_several_hosts = len({state.host for state in ranks.values()}) > 1
        size = max(state.world_size or state.rank + 1 for state in ranks.values())
        self._world = range(min(size, _MOST_RANKS))
        self._groups: dict[tuple[str, str], dict[int, dict[int, Collective]]] = {}
        for state in ranks.values():
            for each in state.collectives or ():
                self._groups.setdefault((each.group, each.backend), {}).setdefault(state.rank, {})[each.number] = each
        ends = [(s.ended_at - _head_start(s), s.rank) for s in ranks.values() if s.ended_at and s.ending != "finished"]
        self._first_to_fail: int | None
        self._first_failure, self._first_to_fail = min(ends, default=(float("inf"), None))

    def verdict(self) -> Verdict | None:
        if silent := [rank for rank, state in self._ranks.items() if state.ending == "silent"]:
            return Verdict("peer-lost", f"nothing is heard any more from {self._name(silent)}", silent, "likely")
        first = self._ranks.get(self._first_to_fail) if self._first_to_fail is not None else None
        if first and first.ending == "killed" and first.status not in (None, -signal.SIGABRT):  # As NCCL ends a wait.
            return self._different_calls() or self._death()
        blocked = [each for group, calls in self._groups.items() if (each := self._blocked(group[0], calls))]
        if not blocked and not any(each.is_pending for s in self._ranks.values() for each in s.collectives or ()):
            blocked = self._blocked_by_stacks()
        return self._different_calls() or self._absence(blocked) or self._death() or self._all_present()

    def _members(self, group: str, calls: _Calls) -> Sequence[int]:
        for rank in calls:
            if group in self._ranks[rank].groups:
                return self._ranks[rank].groups[group]
        is_of_all = group == "0" or all(self._ranks[rank].pid for rank in calls)
        return self._world if is_of_all else sorted(calls)

    def _different_calls(self) -> Verdict | None:
        """Find the first difference since the last collective that all ranks agreed on and came through."""
        for calls in self._groups.values():
            by_number: dict[int, dict[tuple[str, str], list[int]]] = {}
            for rank, own in calls.items():
                for number, each in own.items():
                    by_number.setdefault(number, {}).setdefault((each.name, each.sizes), []).append(rank)
            first = None
            for number in sorted(by_number, reverse=True):
                if len(by_number[number]) > 1:
                    first = number
                elif all(number in own and not own[number].is_pending for own in calls.values()):
                    break
            if first is not None:
                return self._describe_difference(calls, first, sorted(by_number[first].values(), key=len))
        return None

    def _describe_difference(self, calls: _Calls, number: int, sides: list[list[int]]) -> Verdict:
        names_differ, clauses = calls[sides[0][0]][number].name != calls[sides[-1][0]][number].name, []
        for ranks in (sides[0], sides[-1]):
            each = calls[ranks[0]][number]
            what = _title(each) + ("" if names_differ else f" with {each.sizes}")
            clauses.append(f"{self._name(ranks)} called {what}{self._at(ranks, each)}")
        return Verdict("collective-mismatch", ", but ".join(clauses), sides[0])

    def _blocked(self, group: str, calls: _Calls) -> _Blocked | None:
        """Find the first collective of a group that only some of its ranks have entered."""
        members = self._members(group, calls)
        known = [rank for rank in members if rank in self._ranks and self._ranks[rank].collectives is not None]
        last = {rank: max(calls.get(rank, {0: None})) for rank in known}
        pending = [number for own in calls.values() for number, each in own.items() if each.is_pending]
        number = min(last.values(), default=0) + 1
        missing = [rank for rank in known if last[rank] < number]
        if number > max(last.values(), default=0):  # All that are known are level, so they wait for one that is not.
            number = min(pending, default=0)
            missing = [rank for rank in members if rank not in last]
        entered = [rank for rank in known if number in calls.get(rank, ())]
        # A group that is rarely used may have dropped out of one rank's record.
        if not entered or not missing or not (pending or group == "0" or missing[0] in calls):
            return None
        if any(self._has_finished(rank) and not calls[rank][number].is_pending for rank in entered):
            return None  # It came through, so what is known of the missing ranks is out of date.
        # gloo retires a collective that has failed. But a rank that has gone on for long has not waited at all.
        if not pending and any(self._ranks[rank].ending is None and last[rank] > number for rank in entered):
            return None
        return _Blocked(calls[entered[0]][number], entered, missing)

    def _blocked_by_stacks(self) -> list[_Blocked]:
        """Where the flight recorder shows nothing, go by which ranks are inside `torch.distributed` or `backward`."""
        calls: dict[str, list[int]] = {}
        finished = [s.count for rank, s in self._ranks.items() if s.count is not None and self._has_finished(rank)]
        for rank, state in self._ranks.items():
            in_backward = any(frame.function == "backward" for frame in state.frames[-3:])
            if (call := state.call or (in_backward and "backward")) and not self._has_finished(rank):
                calls.setdefault(call, []).append(rank)
            elif state.ending == "failed" and finished and (state.count or 0) > min(finished):
                calls.setdefault("a collective", []).append(rank)
        return [
            _Blocked(Collective("0", "", 0, call, "", True), ranks, [r for r in self._ranks if r not in ranks])
            for call, ranks in calls.items()
            if len(ranks) < len(self._ranks)
        ]

    def _absence(self, blocked: list[_Blocked]) -> Verdict | None:
        """Blame the ranks that others wait for and that do not wait themselves."""
        waiting = {rank for each in blocked for rank in each.entered}
        for each in sorted(blocked, key=lambda each: not each.collective.is_pending):
            if absent := [rank for rank in each.missing if rank not in waiting]:
                return self._describe_absence(each, absent)
        if len(blocked) < 2:
            return None
        ordered = sorted(blocked, key=lambda each: len(each.entered))
        clauses = [f"{self._name(ranks)} called {_title(each)}{self._at(ranks, each)}" for each, ranks, _ in ordered]
        # A backward pass may be in the same collective as the others, and a send waits for its receive.
        is_sure = all(each.is_pending and not _MAY_MATCH.search(each.name) for each, _, _ in blocked)
        cause = "collective-mismatch" if is_sure else "hang"
        return Verdict(cause, f"{clauses[0]}, but {clauses[-1]}", ordered[0].entered, "likely")

    def _describe_absence(self, blocked: _Blocked, absent: list[int]) -> Verdict | None:
        title, first = _title(blocked.collective), self._ranks.get(absent[0])
        waits = f"{self._name(blocked.entered)} waited in {title}{self._at(blocked.entered, blocked.collective)}"
        if finished := [rank for rank in absent if self._has_finished(rank)]:
            state = self._ranks[finished[0]]
            after = f" after step {state.step:,}" if state.step else ""
            return Verdict("collective-mismatch", f"{self._name(finished)} finished{after}, while {waits}", finished)
        if self._first_to_fail in absent or (first and first.ending == "stopped"):
            return None
        if first is None:
            lack = "dump" if self._ranks[blocked.entered[0]].pid is None else "report"
            return Verdict("hang", f"{waits}; there is no {lack} of {rank_list(absent)}", absent, "likely")
        who = "it" if len(absent) == 1 else f"rank {first.rank}"
        where = f"; {who} {'was' if first.ending else 'is'} at {first.place}" if first.place else ""
        where += f", in {first.call}" if first.call else ""
        last = first.collectives[-1] if first.collectives else None
        if not where and last and last.place:
            where = f"; {who} was last seen at {last.place}, in {_title(last)}"
        is_known = blocked.collective.number and first.collectives is not None
        is_sure = is_known and (blocked.collective.is_pending or self._first_to_fail is not None)
        return Verdict(
            "hang", f"{self._name(absent)} never entered {title}{where}", absent, "certain" if is_sure else "likely"
        )

    def _has_finished(self, rank: int) -> bool:
        """A rank that ended well only after another had failed may have been told to end."""
        if (state := self._ranks.get(rank)) is None:
            return False
        has_ended = state.ending == "finished" and (state.ended_at or 0) < self._first_failure
        return has_ended or state.call == "destroy_process_group"

    def _death(self) -> Verdict | None:
        if self._first_to_fail is None or (state := self._ranks[self._first_to_fail]).ending == "stopped":
            return None
        if state.ending == "failed" and not any(self._is_behind(state, other) for other in self._ranks.values()):
            return None  # It may only have been the first to notice that another rank had gone.
        how = "failed first" if state.ending == "failed" else "died without a Python error"
        if state.status and state.status > 0:
            how = f"exited with code {state.status}"
        elif state.status:
            with suppress(ValueError):
                how = f"was killed by {signal.Signals(-state.status).name}"
        if seen := ", ".join(filter(None, [f"step {state.step:,}" if state.step else None, state.place])):
            how += f"; it was last seen at {seen}"
        confidence: Confidence = "certain" if state.ending == "killed" and state.status else "likely"
        who = f"rank {state.rank} (pid {state.pid} on {state.host})"
        return Verdict("peer-lost", f"{who} {how}", [state.rank], confidence)

    def _is_behind(self, state: RankState, other: RankState) -> bool:
        both = (calls for calls in self._groups.values() if state.rank in calls and other.rank in calls)
        return any(max(calls[state.rank]) < max(calls[other.rank]) for calls in both)

    def _all_present(self) -> Verdict | None:
        for (group, _), calls in self._groups.items():
            pending = [{number for number, each in own.items() if each.is_pending} for own in calls.values()]
            if len(calls) == len(self._members(group, calls)) > 1 and (common := set.intersection(*pending)):
                title = _title(next(iter(calls.values()))[min(common)])
                summary = f"every rank entered {title}, and it has not finished: suspect the network or a GPU"
                return Verdict("hang", summary, confidence="likely")
        return None

    def _name(self, ranks: Sequence[int]) -> str:
        hosts = {self._ranks[rank].host for rank in ranks if rank in self._ranks}
        return rank_list(ranks) + (f" on {hosts.pop()}" if self._is_on_several_hosts and len(hosts) == 1 else "")

    def _at(self, ranks: Sequence[int], collective: Collective) -> str:
        """The place of a rank without a stack is that of a sample, which may be any line of its loop."""
        state = self._ranks[ranks[0]]
        return f" at {place}" if (place := collective.place or (state.frames and state.place)) else ""


def _head_start(state: RankState) -> float:
    """Other ranks may notice a death before `run` does. SIGTERM and SIGABRT are how the survivors end."""
    is_sudden = state.ending == "killed" and state.status not in (None, -signal.SIGTERM, -signal.SIGABRT)
    return _SECONDS_TO_NOTICE_A_DEATH if is_sudden else 0.0


def _title(collective: Collective) -> str:
    number = f" #{collective.number}" if collective.number else ""
    return f"{collective.name}{number}" + ("" if collective.group == "0" else f" of process group {collective.group}")


def _evidence(ranks: Mapping[int, RankState], culprits: Sequence[int]) -> Iterator[Evidence]:
    """Yield one line for each set of ranks that are in the same state, the culprits first."""
    alike: dict[str, list[RankState]] = {}
    blamed = set(culprits)
    for state in sorted(ranks.values(), key=lambda state: state.rank not in blamed):
        calls = state.collectives or ()
        last = next((each for each in calls if each.is_pending), calls[-1] if calls else None)
        place = state.place or (last and last.place)
        facts = [
            state.ending,
            place and f"at {place}",
            last and f"{'waiting in' if last.is_pending else 'last entered'} {_title(last)}",
        ]
        alike.setdefault(", ".join(filter(None, facts)), []).append(state)
    for text, states in [item for item in alike.items() if item[0]][:_MOST_EVIDENCE]:
        rank = states[0].rank if len(states) == 1 else None
        yield Evidence(states[0].source, f"{rank_list([state.rank for state in states])}: {text}", rank=rank)
