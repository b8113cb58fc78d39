"""Joins the runs of one job, so that its attempts, requeues and nodes read as one run."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any

from torchward.diagnosis.rank.cut_off import cut_off_findings
from torchward.findings import Finding, root_cause
from torchward.record.limits import Entry
from torchward.record.reading.history import RecordedJob, Start
from torchward.record.reading.nodes import deciding_node
from torchward.record.reading.reader import RecordedRun

_OF_EVERY_NODE = frozenset({"checkpoint", "save-failed", "set-aside", "stacks", "requeued", "submitted", "loaded"})
_OF_THE_FIRST_RANK = frozenset({"attempt-started", "progress", "snapshot", "resume", "stdout", "printed"})
_ADDED_KEYS = frozenset({"node", "nodes", "waited", "stopped"})  # For the timeline.
_OUTPUT = frozenset({"log", "stdout", "printed", "one-output"})


@dataclass(frozen=True)
class Job(RecordedRun):
    """A job as one run. Its outcome is that of the node that decided how its last start ended.

    Attempts are numbered through. Times are shifted to leave out the waits between starts, which `waited` adds up.

    Attributes:
        starts: The runs, as they were recorded.
        last: The run from which the outcome comes.
        attempts: As in `report.json`, for all starts.
        continued_in: As in `RecordedJob`.
    """

    starts: list[Start]
    last: RecordedRun
    attempts: list[dict[str, Any]]
    waited: float
    continued_in: str | None

    @property
    def findings(self) -> list[Finding]:
        return findings_of(self.last)

    @property
    def has_finished(self) -> bool:
        return self.last.has_finished

    @property
    def stopped(self) -> dict[str, Any]:
        """Only one of the nodes requeues a job."""
        return next((run.stopped for run in self.starts[-1] if run.stopped.get("requeued")), self.last.stopped)

    @property
    def was_stopped(self) -> bool:
        return self.last.was_stopped

    @property
    def last_start(self) -> "Job":
        return join(RecordedJob(self.starts[-1:]))

    @property
    def hosts(self) -> list[str]:
        return list(dict.fromkeys(run.node for start in self.starts for run in start))


def findings_of(run: RecordedRun) -> list[Finding]:
    """Return a run's findings. For one that was cut off, what its record shows of the cause comes first."""
    deduced = cut_off_findings(run) if run.state == "abandoned" and not run.stopped else []
    return [*deduced, *(finding for finding in run.findings if all(finding.cause != own.cause for own in deduced))]


def join(job: RecordedJob) -> Job:
    entries: list[Entry] = []
    attempts: list[dict[str, Any]] = []
    started = ended = job.starts[0][0].started
    waited, earlier_attempts = 0.0, 0
    for start in job.starts:
        if start is not job.starts[-1]:  # A run on another machine seems to live until it has long been silent.
            start = [replace(run, state="abandoned") if run.state == "running" else run for run in start]
        last, gap = deciding_node(start), max(0.0, start[0].started - waited - ended)
        waited += gap
        own = sorted(_entries_of(start, last, gap), key=itemgetter("time"))
        if any(entry["kind"] == "attempt-started" for entry in own):
            entries = [entry for entry in entries if entry["kind"] not in _OUTPUT]
        entries += (_renumbered(entry, earlier_attempts) | {"time": entry["time"] - waited} for entry in own)
        attempts += (_renumbered(attempt, earlier_attempts) for attempt in _attempts_of(last))
        if attempts and any(run.stopped.get("requeued") for run in start):
            attempts[-1] = attempts[-1] | {"requeued": True}
        earlier_attempts += max((e["attempt"] for e in own if e["kind"] == "attempt-started"), default=0)
        ended = max(ended, *(run.ended - waited for run in start))
    merged: dict[str, Any] = vars(last) | {"started": started, "ended": ended, "entries": tuple(entries)}
    return Job(**merged, starts=job.starts, last=last, attempts=attempts, waited=waited, continued_in=job.continued_in)


def _entries_of(start: Start, deciding: RecordedRun, gap: float) -> Iterator[Entry]:
    first = min(start, key=_lowest_rank)
    warned = set()
    for run in start:
        node = {"node": run.node} if len(start) > 1 else {}
        ending = run.of_kind("attempt-ended")[-1:] if run.report and run.was_stopped else []
        for recorded in run.entries:
            entry = {key: value for key, value in recorded.items() if key not in _ADDED_KEYS}
            kind = entry["kind"]
            if ending and recorded is ending[0]:
                entry["stopped"] = run.stopped.get("reason") or ""
            if kind == "finding":
                if (summary := entry["finding"]["summary"]) not in warned or not node:
                    yield entry | node
                warned.add(summary)
            elif kind == "attempt-started" and run is first and entry["attempt"] == 1:
                yield entry | {"nodes": [each.node for each in start], "waited": gap}
            elif kind in _OF_EVERY_NODE or run is (first if kind in _OF_THE_FIRST_RANK else deciding):
                yield entry | node
    if deciding.state == "abandoned":
        root = root_cause(findings_of(deciding))
        cause = root.cause if root else deciding.stopped.get("reason")
        yield {"kind": "cut-off", "time": deciding.ended, "cause": cause} | (
            {"node": deciding.node} if len(start) > 1 else {}
        )


def _attempts_of(run: RecordedRun) -> list[dict[str, Any]]:
    """A run without a report has only the exit codes of its earlier attempts."""
    if run.report:
        return list(run.report["attempts"])
    codes = {entry["attempt"]: entry["exit_code"] for entry in run.of_kind("attempt-ended")}
    errors = [finding.to_dict() for finding in findings_of(run) if finding.severity == "error"]
    return [
        {"attempt": n, "started": entry["time"], "exit_code": codes.get(n), "findings": [] if n in codes else errors}
        for entry in run.of_kind("attempt-started")
        if (n := entry["attempt"]) in codes or run.state == "abandoned"
    ]


def _lowest_rank(run: RecordedRun) -> tuple[float, int]:
    rank = min((entry["rank"] for entry in run.of_kind("progress")), default=float("inf"))
    return rank, run.scheduled.get("task", 0)


def _renumbered(entry: Entry, earlier: int) -> Entry:
    return entry | {"attempt": entry["attempt"] + earlier} if isinstance(entry.get("attempt"), int) else entry
