"""Summarize a recorded run. The terminal report and the HTML page both use these texts and figures."""

import os
import signal
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, Literal, NamedTuple

from torchward import causes
from torchward.diagnosis.events import Frame
from torchward.findings import Finding, root_cause
from torchward.findings.text import natural_key
from torchward.findings.units import count, format_size, format_time
from torchward.host.disks.mounts import is_within
from torchward.record import gauges, masking
from torchward.record.gauges import Reading, format_amount, split_name
from torchward.record.limits import Entry
from torchward.record.reading.reader import RecordedRun
from torchward.render.diagnosis import describe_unknown_error
from torchward.render.report.job import Job, findings_of
from torchward.render.report.times import local_time
from torchward.render.report.work import work_of

Tone = Literal["ok", "warning", "error", "plain"]

_MAX_RESOURCES = 64
_MAX_NAMES = 4
_LONG_SILENCE_SECONDS = 120
_WARNING_SHARE, _FULL_SHARE = 0.8, 0.95  # Fractions of a limit.

_TITLES = {
    gauges.JOB_MEMORY: "Memory of the job",
    gauges.CGROUP_MEMORY: "Memory of its cgroup",
    gauges.MACHINE_MEMORY: "Memory of the machine",
    gauges.ADDRESS_SPACE: "Address space",
    gauges.GPU: "Memory of GPU {}",
    gauges.DISK: "Space on {}",
    gauges.INODES: "Inodes on {}",
    gauges.SHM: "/dev/shm",
    gauges.DESCRIPTORS: "Open files",
}
_OUTCOME_TONES: dict[str, Tone] = {"running": "plain", "finished": "ok", "failed": "error"}
_RESUME_TONES: dict[str, Tone] = {"exact": "ok", "refused": "error"}
_TIMELINE_KINDS = frozenset(
    {
        "attempt-started",
        "attempt-ended",
        "checkpoint",
        "save-failed",
        "finding",
        "signal",
        "set-aside",
        "stacks",
        "resume",
        "requeued",
        "cut-off",
        "not-started",
    }
)


@dataclass(frozen=True)
class ResourceUsage:
    """One gauge over a run. Times are seconds from its start."""

    name: str
    readings: tuple[tuple[float, Reading], ...]

    @property
    def kind(self) -> str:
        return split_name(self.name)[0]

    @property
    def device(self) -> str:
        """A disk's mount point or a GPU's index."""
        return split_name(self.name)[1]

    @property
    def title(self) -> str:
        return _TITLES[self.kind].format(self.device)

    @property
    def growth(self) -> float:
        """The fraction of the initial free room that was in use at the peak."""
        first = self.readings[0][1]
        return (self.peak.used - first.used) / max(1, first.limit - first.used)

    @property
    def peak(self) -> Reading:
        return max((reading for _, reading in self.readings), key=lambda reading: (reading.used, reading.limit))

    @property
    def percent(self) -> str:
        share = self.peak.share
        return "<1%" if 0 < share < 0.01 else f"{int(share * 100)}%"

    @property
    def tone(self) -> Tone:
        return (
            "error" if self.peak.share >= _FULL_SHARE else "warning" if self.peak.share >= _WARNING_SHARE else "plain"
        )

    def amount(self, amount: float) -> str:
        return format_amount(self.kind, amount)


class TimelineEvent(NamedTuple):
    """A line of the timeline, `seconds` after the start."""

    seconds: float
    kind: str
    tone: Tone
    text: str


def outcome_word(run: RecordedRun) -> str:
    if run.state != "finished":
        return "running" if run.state == "running" else "cut off"
    if run.stopped.get("requeued"):
        return "requeued"
    return "finished" if run.has_finished else "stopped" if run.was_stopped else "failed"


def stop_reason(run: RecordedRun) -> str | None:
    return str(reason) if (reason := run.stopped.get("reason")) else None


def outcome(run: Job) -> tuple[Tone, str]:
    """Say in a few words how the job ended."""
    word, duration = outcome_word(run), format_time(run.ended - run.started)
    text = f"{word.capitalize()} {'for' if word == 'running' else 'after'} {duration}"
    if reason := stop_reason(run):
        text += f" ({reason})"
    elif run.exit_code:
        text += f", with {_exit_text(run.exit_code)}"
    return _OUTCOME_TONES.get(word, "warning"), text


def overview(run: Job) -> dict[str, Any]:
    """Return the JSON keys that `runs` and `report` have in common."""
    root, work, last = root_cause(run.findings), work_of(run), run.last_start
    return {
        "state": run.state,
        "outcome": outcome_word(run),
        "cause": root and root.cause,
        "exit_code": run.exit_code,
        "stopped": run.stopped or None,
        "command": run.command,
        "directory": run.directory,
        "host": run.host,
        "hosts": run.hosts,
        "job_id": run.scheduled.get("id"),
        "started": last.started,
        "seconds": round(last.ended - last.started, 3),
        "first_started": run.started,
        "total_seconds": round(run.ended - run.started, 3),
        "waited_seconds": round(run.waited, 3),
        "step": work.step,
        "step_is_exact": work.step_is_exact,
        "loss": work.loss,
        "record": run.path,
        "records": [node.path for start in run.starts for node in start],
    }


def nodes(run: Job) -> list[tuple[str, Tone, str]]:
    """Say how the last start ended on each node, if it had several. Nodes with the same ending share a line."""
    endings: dict[tuple[Tone, str], list[str]] = {}
    for node in sorted(run.starts[-1], key=lambda node: (node is not run.last, natural_key(node.node))):
        word, root = outcome_word(node), root_cause(findings_of(node))
        why = root.cause if root else node.report and node.report["exception"] and node.report["exception"]["text"]
        text = word + (f" with {_exit_text(node.exit_code)}" if node.exit_code else "") + (f": {why}" if why else "")
        endings.setdefault((_OUTCOME_TONES.get(word, "warning"), text), []).append(node.node)
    return [(_listed(names), *ending) for ending, names in endings.items()] if run.starts[-1][1:] else []


def explanation(run: Job) -> str | None:
    """Describe a failed run that has no root cause."""
    if run.state == "running" and (silence := time.time() - run.last.ended) > _LONG_SILENCE_SECONDS:
        return f"Nothing has been recorded for {format_time(silence)}. The job may be suspended, or its machine down."
    if run.state == "abandoned":
        last = f"The last entry is from {local_time(run.last.ended)}."
        if root_cause(run.findings):
            return f"The record has no end. {last}"
        if run.stopped:
            return f"The record ends at the job's time limit, where Slurm kills a job. {last}"
        if signals := [e for e in run.last.of_kind("signal") if run.last.was_stopped]:
            return f"The record has no end: torchward was killed after it had received {signals[-1]['name']}. {last}"
        return f"The record has no end: torchward itself was killed, or the machine went down. {last}"
    if not run.exit_code or root_cause(run.findings):
        return None
    if refusals := [entry for entry in run.last.of_kind("resume") if entry["verdict"] == "refused"]:
        return f"{_resume_text(refusals[-1])}."
    if reasons := run.last.of_kind("not-started"):
        return f"The job was not started: {reasons[-1]['text']}"
    if error := run.report and run.report["exception"]:
        return describe_unknown_error(error["text"], error.get("in_program") is True)
    if any(finding.severity == "error" for finding in run.findings):
        return "The record does not settle why the job failed."
    last_start = max((entry["time"] for entry in run.of_kind("attempt-started")), default=0)
    if signals := [entry for entry in run.of_kind("signal") if entry["time"] >= last_start]:
        return f"The job ended after it was sent {signals[-1]['name']}."
    return "Nothing shows a failure of the machine."


def exception_lines(run: Job) -> list[str]:
    """Format an ordinary bug's exception and the user's frame as Python would."""
    if not run.report or (error := run.report["exception"]) is None:
        return []
    if (frame := error["frame"]) is None:
        return [error["text"]]
    place = str(Frame(frame["path"], frame["line"], frame["function"]))
    return [place, *([f"  {frame['source']}"] if frame["source"] else []), error["text"]]


def earlier_failures(run: Job) -> list[tuple[int, Finding]]:
    """List the restarted attempts, each with its first finding. A repeated cause is listed once.

    The fixes are left out for an earlier start, since they tell how to go on from where the job was then.
    """
    shown = {finding.cause for finding in run.findings if finding.severity == "error"}
    failures, earlier = [], len(run.attempts) - len(run.last_start.attempts)
    for index, attempt in enumerate(run.attempts if run.state == "running" else run.attempts[:-1]):
        if attempt.get("requeued"):  # That went as planned.
            continue
        if attempt["findings"] and (finding := Finding.from_dict(attempt["findings"][0])).cause not in shown:
            shown.add(finding.cause)
            failures.append((attempt["attempt"], replace(finding, fixes=()) if index < earlier else finding))
    return failures


def log_title(run: Job) -> str:
    return "End of standard output and error" if run.has_one_output else "End of standard error"


def command_line(run: Job) -> str:
    return masking.command_line(run.command)


def place(run: Job) -> str:
    """Name the hosts, and the scheduler's job."""
    return _listed(run.hosts) + (f" (Slurm job {run.scheduled['id']})" if run.scheduled else "")


def _listed(names: list[str]) -> str:
    names = sorted(set(names), key=natural_key)
    return ", ".join(names) if len(names) <= _MAX_NAMES else f"{names[0]} and {len(names) - 1} others"


def resources(run: Job) -> list[ResourceUsage]:
    series: dict[str, list[tuple[float, Reading]]] = {}
    for sample in run.of_kind("sample"):
        for name, reading in sample["gauges"].items():
            if name in series or (split_name(name)[0] in _TITLES and len(series) < _MAX_RESOURCES):
                series.setdefault(name, []).append((sample["time"] - run.started, Reading(*reading)))
    found = (ResourceUsage(name, tuple(readings)) for name, readings in series.items())
    return sorted(found, key=lambda resource: list(_TITLES).index(resource.kind))


def exhausted_resource(run: Job, findings: list[Finding], candidates: list[ResourceUsage]) -> ResourceUsage | None:
    """Find the resource that the first finding is about, from the recorded saves and samples."""
    cause = causes.catalogue().get(findings[0].cause) if findings else None
    suspects = [resource for resource in candidates if cause and resource.kind in cause.runs_out_of]
    if not suspects:
        return None
    if disk := _disk_of_failed_save(run, suspects):
        return disk
    is_forecast = findings[0].severity == "warning"
    return max(suspects, key=lambda resource: (resource.growth if is_forecast else 0, resource.peak.share))


def _disk_of_failed_save(run: Job, suspects: list[ResourceUsage]) -> ResourceUsage | None:
    """Find the disk whose mount point holds the last failed save, unless a symlink must have led elsewhere."""
    if not (failed := run.of_kind("save-failed")):
        return None
    path = os.path.join(run.directory or "", failed[-1]["path"])
    disks = [resource for resource in suspects if resource.kind == gauges.DISK and is_within(path, resource.device)]
    if (disk := max(disks, key=lambda resource: len(resource.device), default=None)) is None:
        return None
    if largest_save := max((save["bytes"] for save in run.of_kind("checkpoint")), default=0):
        return disk if disk.peak.limit - disk.peak.used <= 2 * largest_save else None
    return None if disk.device == "/" and disk.peak.share < _WARNING_SHARE else disk


def saves(run: Job) -> int:
    return sum(entry["count"] for entry in run.of_kind("checkpoint"))


def timeline(run: Job) -> Iterator[TimelineEvent]:
    """List the events. Consecutive saves are merged into one event."""
    events = [entry for entry in run.entries if entry["kind"] in _TIMELINE_KINDS]
    for are_saves, group in groupby(events, key=lambda entry: entry["kind"] == "checkpoint"):
        entries = list(group)
        if are_saves:
            yield TimelineEvent(entries[-1]["time"] - run.started, "checkpoint", "ok", _saves_text(run, entries))
        else:
            for entry in entries:
                tone, text = _event_text(run, entry)
                node = f"{entry['node']}: " if "node" in entry and entry["kind"] != "resume" else ""
                yield TimelineEvent(entry["time"] - run.started, entry["kind"], tone, node + text)


def save_text(run: Job, save: Entry) -> str:
    return f"{run.relative(save['path'])} ({format_size(save['bytes'])} in {_save_duration(save['seconds'])})"


def _saves_text(run: Job, entries: list[Entry]) -> str:
    number, last = sum(entry["count"] for entry in entries), save_text(run, entries[-1])
    ranks = len({rank for entry in entries if type(rank := entry.get("rank")) is int})
    by = f" by {ranks:,} ranks" if ranks > 1 else ""
    return f"Saved {last}" if number == 1 else f"{count(number, 'save')}{by}, the last {last}"


def _event_text(run: Job, entry: Entry) -> tuple[Tone, str]:
    match entry["kind"]:
        case "attempt-started":
            text = "Started" if entry["attempt"] <= 1 else f"Started again, attempt {entry['attempt']}"
            text += f", on {_listed(entry['nodes'])}" if "nodes" in entry and run.hosts[1:] else ""
            return "plain", text + (f", after a wait of {format_time(entry['waited'])}" if entry.get("waited") else "")
        case "requeued":
            return "plain", f"Requeued job {entry['job']}: {entry['reason']}"
        case "not-started":
            return "error", f"Not started: {entry['text']}"
        case "cut-off":
            return "error", "Cut off" + (f": {entry['cause']}" if entry["cause"] else "")
        case "attempt-ended" if entry.get("stopped") is not None:
            return "warning", f"Stopped with {_exit_text(entry['exit_code'])}" + (
                f": {entry['stopped']}" if entry["stopped"] else ""
            )
        case "attempt-ended" if entry["exit_code"] == 0:
            return "ok", "Finished"
        case "attempt-ended":
            cause = _cause_of_attempt(run, entry["attempt"])
            return "error", f"Failed with {_exit_text(entry['exit_code'])}" + (f": {cause}" if cause else "")
        case "save-failed":
            rank = "" if entry.get("rank") is None else f" on rank {entry['rank']}"
            return "error", f"Saving {run.relative(entry['path'])} failed{rank}"
        case "finding":
            return entry["finding"]["severity"], entry["finding"]["summary"]
        case "signal":
            return "warning", f"Received {entry['name']}"
        case "resume":
            return _RESUME_TONES.get(entry["verdict"], "warning"), _resume_text(entry)
        case "set-aside":
            return "warning", f"Set {run.relative(entry['path'])} aside, as {run.relative(entry['to'])}"
    return "warning", "Took every process's stack"


def _resume_text(entry: Entry) -> str:
    at = "" if entry["step"] is None else f" at step {entry['step']:,}"
    return f"{'Refused to resume' if entry['verdict'] == 'refused' else 'Resumed'}{at}: {entry['text']}"


def _cause_of_attempt(run: Job, number: int) -> str | None:
    attempts = [attempt for attempt in run.attempts if attempt["attempt"] == number]
    root = root_cause(Finding.from_dict(finding) for attempt in attempts for finding in attempt["findings"])
    return root.cause if root else None


def _exit_text(code: int) -> str:
    names = {128 + number.value: number.name for number in signal.Signals}
    return f"exit code {code} ({names[code]})" if code in names else f"exit code {code}"


def _save_duration(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms" if seconds < 0.95 else format_time(seconds)
