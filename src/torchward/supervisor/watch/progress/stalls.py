"""Watches one attempt's progress on all its nodes: stalls, hangs, stragglers, and a loss that has turned NaN."""

import time
from dataclasses import replace

from torchward import causes
from torchward.diagnosis.events import Frame
from torchward.diagnosis.ranks.state import RankState
from torchward.findings import Evidence, Finding
from torchward.findings.finding import as_warning
from torchward.findings.units import format_time
from torchward.host.platforms import current_platforms
from torchward.record import events
from torchward.supervisor.context import RunContext
from torchward.supervisor.listener import Peer
from torchward.supervisor.observations import Observations
from torchward.supervisor.process.forwarding import LONGEST_SAVE_SECONDS
from torchward.supervisor.process.output import JobOutput
from torchward.supervisor.watch.pace import Pace
from torchward.supervisor.watch.progress import stacks, stragglers
from torchward.supervisor.watch.progress.activity import Activity, MainThread
from torchward.supervisor.watch.progress.nodes import Nodes, NodeView
from torchward.supervisor.watch.progress.ranks import LocalRanks

SHORTEST_STALL_SECONDS = 300.0
TIMES_THE_LONGEST_PAUSE = 5

_IDLE_SECONDS_OF_A_STALL = 240.0
_LONGEST_INTERVAL_SECONDS, _MEASUREMENTS_PER_TIMEOUT = 10.0, 4
_STRAGGLERS_CORE_SHARE, _STRAGGLERS_SECONDS = 0.005, 1.0
_OTHER_NODES_SECONDS = 4.0
_LONGEST_START_SECONDS = 1800.0  # torch's own default timeout. Until the nodes have met, they cannot see each other.
_JOINING_SECONDS = 1.0  # For this node's other ranks to report, before the job is taken to have more nodes.


class StallWatch:
    """Give it each event, call `check` several times a second, and call `finish` once the job has ended.

    Attributes:
        hang: The finding for which this `run`, or that of another node, has ended the job.
    """

    def __init__(self, context: RunContext, seen: Observations, output: JobOutput) -> None:
        self._context, self._seen, self._output = context, seen, output
        self._timeout = context.options.hang_timeout
        interval = min((self._timeout or float("inf")) / _MEASUREMENTS_PER_TIMEOUT, _LONGEST_INTERVAL_SECONDS)
        self._activity = Activity(interval, counts_open_loops=not self._timeout)
        self._ranks = LocalRanks()
        self._nodes: Nodes | None = None
        self._positions: dict[Peer, events.Position] = {}
        self._progressed_at: float | None = None
        self._longest_pause = 0.0
        self._is_stalled = self._has_warned_of_loss = self._has_new_samples = self._has_waited_for_nodes = False
        self._stragglers: set[int] = set()
        self._stragglers_pace, self._compared_at = Pace(_STRAGGLERS_CORE_SHARE), 0.0
        self.hang: Finding | None = None

    def take(self, peer: Peer, event: events.JobEvent) -> None:
        has_progressed = self._ranks.take(peer, event)
        self._has_new_samples |= has_progressed
        match event:
            case events.Position():
                self._positions[peer] = event
            case events.Joined():
                self._activity.reset()
            case events.Disconnected():
                self._positions.pop(peer, None)
            case events.Steps():
                has_progressed = True
                self._positions.pop(peer, None)
                self._check_loss(event)
        if has_progressed:
            self._note_progress()

    def check(self) -> bool:
        """Warn of what there is to warn of. Return whether `--hang-timeout` has run out."""
        self._exchange()
        now = time.monotonic()
        if self._has_new_samples and now - self._compared_at > _STRAGGLERS_SECONDS and self._stragglers_pace.allows():
            with self._stragglers_pace.charging():
                self._find_stragglers()
        if not self._activity.due() or not (self._timeout or self._progressed_at):
            return False
        printed = self._output.active_since(self._activity.measured_at)
        threads = self._main_threads()
        self._activity.measure(self._context.processes.members(), threads, printed=printed)
        idle = min([self._idle_seconds(), *(node.idle_seconds for node in self._others() if not node.is_over)])
        if self._timeout and idle >= self._timeout:
            if idle >= _LONGEST_START_SECONDS or not self._activity.is_joining_other_nodes(threads):
                return True
            self._say_that_it_waits_for_nodes()
        pause = now - (self._progressed_at or now)
        is_long = pause >= max(SHORTEST_STALL_SECONDS, TIMES_THE_LONGEST_PAUSE * self._longest_pause)
        if is_long and idle >= _IDLE_SECONDS_OF_A_STALL and not self._is_stalled:
            self._warn_of_stall(pause)
        return False

    def declare_hang(self, dumped: list[stacks.Stack]) -> Finding:
        """Return the finding for a job that is about to be ended as hung, and pass it to the other nodes."""
        self._exchange(now=True)
        ended = f"The job made no progress for {format_time(self._timeout or 0)}, so it was ended."
        self.hang = self._hang_of_other_node() or self._finding(dumped, ended)
        self._exchange(now=True)
        return self.hang

    def finish(self, *, failed: bool, stopped: bool) -> Finding | None:
        """Return what the ranks show of a job that has `failed`, unless it was `stopped` from outside."""
        self._ranks.read_launcher_log(self._output.log.tail)
        if stopped:
            for state in self._ranks.states:
                state.ending = "stopped"
        if self._has_new_samples and not failed:
            self._find_stragglers()
        self._exchange(now=True)
        deadline = time.monotonic() + _OTHER_NODES_SECONDS
        while failed and not stopped and not self.hang and self._awaits_other_nodes() and time.monotonic() < deadline:
            time.sleep(0.2)
            self._exchange(now=True)
        self._exchange(now=True, is_over=True)
        if not failed or stopped or not self._ranks.states:
            return None
        self.hang = self.hang or self._hang_of_other_node()  # Ending that node's ranks has made these fail.
        return None if self.hang else self._verdict()

    # Progress

    def _note_progress(self) -> None:
        now = time.monotonic()
        pause, self._progressed_at = now - (self._progressed_at or now), now
        if self._is_stalled:
            self._context.console.say(f"the job has moved on again, after {format_time(pause)}")
        self._longest_pause, self._is_stalled = max(self._longest_pause, pause), False
        self._activity.reset()

    def _idle_seconds(self) -> float:
        """A save may be quiet for a long time."""
        extra = LONGEST_SAVE_SECONDS + self._context.options.wait_for_space if self._seen.saves else 0
        return self._activity.idle_seconds - extra

    def _main_threads(self) -> dict[int, MainThread]:
        return {
            peer.pid: MainThread(
                tuple(Frame(*frame) for frame in position.frames),
                position.is_blocked,
                position.uses_cuda,
                tuple(position.threads),
                self._ranks.is_in_collective(peer),
            )
            for peer, position in self._positions.items()
        }

    # Findings

    def _warn_of_stall(self, pause: float) -> None:
        self._is_stalled = True
        found = [stacks.of_frames(peer.pid, peer.rank, position.frames) for peer, position in self._positions.items()]
        found += [stacks.of_rank(state) for node in self._others() for state in node.ranks if not state.ending]
        self._context.console.print(stacks.as_text(found))
        self._context.record.note("stacks", text=stacks.in_full(found))
        step = max((each.step for each in self._seen.steps.values()), default=0)
        since = f" since step {step:,}" if step else ""
        stalled = f"The job has made no progress for {format_time(pause)}{since}, and is left running."
        self._warn(as_warning(self._finding(found, stalled)))

    def _finding(self, found: list[stacks.Stack], sentence: str) -> Finding:
        """Name the rank at fault, or else the line at which the job waits. `sentence` says for how long."""
        evidence = tuple(stacks.evidence(found))
        if verdict := self._verdict():
            return replace(verdict, details=(sentence,), evidence=evidence or verdict.evidence)
        where = stacks.where(found)
        return causes.finding("hang", f"{sentence} {where}".strip(), situation=_situation(where), evidence=evidence)

    def _verdict(self) -> Finding | None:
        from torchward.diagnosis.ranks.verdict import judge  # It loads the log parser.

        return judge(self._states(), _situation())

    def _find_stragglers(self) -> None:
        self._has_new_samples, self._compared_at = False, time.monotonic()
        samples = self._ranks.samples | {rank: own for node in self._others() for rank, own in node.samples.items()}
        for rank, finding in stragglers.find(samples, {state.rank: state for state in self._states()}, _situation):
            if rank not in self._stragglers:
                self._stragglers.add(rank)
                self._warn(finding)

    def _check_loss(self, event: events.Steps) -> None:
        if event.non_finite_since is None or self._has_warned_of_loss:
            return
        self._has_warned_of_loss = True
        summary = f"The loss has been NaN or infinite since step {event.non_finite_since:,}."
        proof = f"no finite loss in steps {event.non_finite_since:,} to {event.step:,}"
        finding = causes.finding(
            "non-finite-loss",
            summary,
            severity="warning",
            situation=_situation(),
            details=["A step is a backward pass. The job is left running."],
            evidence=[Evidence("loss", proof, rank=event.rank)],
        )
        self._warn(finding)

    def _warn(self, finding: Finding) -> None:
        """Every node says it, and the one with the lowest rank notifies."""
        own = min((state.rank for state in self._ranks.states), default=0)
        others = (state.rank for node in self._others() if not node.is_over for state in node.ranks)
        self._context.warn([finding], notify=all(own < rank for rank in others))

    # Other nodes

    def _say_that_it_waits_for_nodes(self) -> None:
        if not self._has_waited_for_nodes:
            self._has_waited_for_nodes, longest = True, format_time(_LONGEST_START_SECONDS)
            self._context.console.say(f"the job waits for ranks on other nodes to start, and is given {longest} for it")

    def _others(self) -> list[NodeView]:
        return self._nodes.others if self._nodes else []

    def _states(self) -> list[RankState]:
        return [*self._ranks.states, *(state for node in self._others() for state in node.ranks)]

    def _hang_of_other_node(self) -> Finding | None:
        return next((node.hang for node in self._others() if node.hang), None)

    def _awaits_other_nodes(self) -> bool:
        """Whether a rank elsewhere may have ended just now, which its `run` has yet to tell."""
        return any(not node.is_over for node in self._others())

    def _exchange(self, *, now: bool = False, is_over: bool = False) -> None:
        record, job = self._context.record, self._ranks.job
        if not (job and job.isalnum() and self._ranks.spans_nodes and record.common_folder):
            return
        if self._nodes is None or self._nodes.job != job:
            if not now and time.monotonic() - self._ranks.joined_at < _JOINING_SECONDS:
                return
            self._nodes = Nodes(record.common_folder, job, record.run)
            record.note("group", key=job)
        if now or self._nodes.due():
            view = NodeView(self._ranks.states, self._ranks.samples, self._idle_seconds(), self.hang, is_over)
            self._nodes.exchange(view, _OTHER_NODES_SECONDS if now else 0)


def _situation(message: str = "") -> causes.Situation:
    return causes.Situation(current_platforms(), message=message)
