"""Tells which recorded runs are one job: its nodes, its requeues, and the later commands that continued it."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import chain
from operator import attrgetter
from typing import TYPE_CHECKING

from torchward.host.disks.mounts import is_within
from torchward.record import index
from torchward.record.limits import Entry
from torchward.record.placement import without_placement
from torchward.record.reading.reader import RecordedRun, UnreadableRecord, read_header, read_run
from torchward.storage.locations import is_url

if TYPE_CHECKING:
    from torchward.record.writer import RecordWriter

Start = list[RecordedRun]
"""One start of a job: a run for each of its nodes."""

_RECENT_RUNS = 200  # `run` looks no further back, so that it soon attends to its job.
_NUMBER = re.compile(r"\d+")
_SEVERAL_NODES = re.compile(r"--(?:nnodes|num[-_](?:machines|nodes))[= ](?!1\b(?!:[2-9]))|--dist[-_]url|\bWORLD_SIZE=")


@dataclass(frozen=True)
class RecordedJob:
    """The starts of one job, oldest first.

    Attributes:
        repeats: Runs in which `run` only said that the job had already finished.
        continued_in: The record of the job's last start, if later starts are left out.
    """

    starts: list[Start]
    repeats: list[RecordedRun] = field(default_factory=list)
    continued_in: str | None = None

    @property
    def runs(self) -> list[RecordedRun]:
        return list(chain(*self.starts, self.repeats))

    def uses(self, path: str) -> bool:
        """Whether the job keeps its state in `path`, or has saved in it or to it."""
        real = cache(_real_path)
        given = (run.invocation.get(key) for run in self.runs for key in ("resume", "checkpoint_dir"))
        saved = (save["path"] for run in self.runs for save in run.of_kind("checkpoint"))
        return any(is_within(real(own), real(path)) for own in chain(given, saved) if own)


def read_jobs(journals: Iterable[str]) -> list[RecordedJob]:
    """Group the runs in `journals`, the job that started last first. Unreadable ones are skipped."""
    runs = []
    for path in {os.path.basename(journal): journal for journal in filter(os.path.isfile, journals)}.values():
        with suppress(OSError, UnreadableRecord):
            runs.append(read_run(path, brief=True))
    jobs: list[RecordedJob] = []
    latest: dict[object, RecordedJob] = {}
    for start in _starts(runs):
        keys = list(_keys(start[0]))
        job = next((latest[key] for key in keys if key in latest and _continues(latest[key], start)), None)
        if job is None:
            jobs.append(job := RecordedJob([]))
        elif not _entries(start, "attempt-started") and start[0].exit_code == 0:
            job.repeats.extend(start)
            continue
        job.starts.append(start)
        if len(job.starts) > 1 or _entries(start, "attempt-started"):  # Not one that found its folder busy.
            latest |= dict.fromkeys(keys, job)
    return sorted(jobs, key=lambda job: job.starts[-1][0].started, reverse=True)


def previous_run(record: "RecordWriter") -> RecordedRun | None:
    """Return the last run before this one that has ended and had the same state folder, scheduler's job or command."""
    if record.journal_path is None or record.folder is None:
        return None
    own = set(_keys(read_header(record.journal_path)))
    journals = {*index.all_journals(_RECENT_RUNS), *index.journals_under(record.folder)}
    for path in sorted(journals, key=os.path.basename, reverse=True)[:_RECENT_RUNS]:
        with suppress(OSError, UnreadableRecord):
            is_earlier = os.path.basename(path) < os.path.basename(record.journal_path)
            if is_earlier and own.intersection(_keys(read_header(path))) and (run := read_run(path)).state != "running":
                return run
    return None


def name_like(loaded: str, save: str) -> str | None:
    """Return the checkpoint that `loaded` is, or is a part of, if its name differs from `save` only in its numbers."""
    folder, name = os.path.split(save)
    own = loaded[len(folder) :].lstrip(os.sep).partition(os.sep)[0]
    is_alike = is_within(loaded, folder) and _NUMBER.split(own) == _NUMBER.split(name)
    return os.path.join(folder, own) if is_alike else None


def _real_path(name: str) -> str:
    with suppress(ValueError):  # No file can have this name.
        return name.rstrip("/") if is_url(name) else os.path.realpath(name)
    return name


def _starts(runs: list[RecordedRun]) -> list[Start]:
    starts: list[Start] = []
    latest: dict[object, Start] = {}
    for run in sorted(runs, key=attrgetter("started")):
        trainings = filter(None, [_group(run), (_command(run), run.invocation.get("resume"))])
        keys = [(_scheduler_key(run), _step(run), training) for training in trainings]
        if start := next((latest[key] for key in keys if key in latest and _is_node_of(latest[key], run)), None):
            start.append(run)
        else:
            starts.append(start := [run])
        latest |= dict.fromkeys(keys, start)
    return starts


def _is_node_of(start: Start, run: RecordedRun) -> bool:
    """Decide for a run that has the same command or process group as `start`, in the same `srun` or in none."""
    if _group(run) and _group(start[0]) and _group(run) != _group(start[0]):
        return False
    if _step(run):
        return all(node.scheduled["task"] != run.scheduled["task"] for node in start)
    return any(run.started <= node.ended for node in start) and (
        bool(_group(run))
        or (_has_several_nodes(run) and all(_place(node) != _place(run) for node in start))
        or (bool(run.invocation.get("resume")) and all(node.host != run.host for node in start))
    )


def _continues(job: RecordedJob, start: Start) -> bool:
    last, run, verdicts = job.starts[-1], start[0], _entries(start, "resume")
    if any(node.state == "finished" and node.ended > run.started + 1 for node in last) and not verdicts:
        return False
    is_same, has_finished = _command(last[0]) == _command(run), all(node.has_finished for node in last)
    if run.invocation.get("resume") != last[0].invocation.get("resume"):
        return False
    has_same_id = bool(run.scheduled) and _scheduler_key(run) == _scheduler_key(last[0])
    if is_same and has_same_id and run.scheduled["restarts"] > last[0].scheduled["restarts"]:
        return True
    if run.invocation.get("resume"):
        if verdicts or (not _entries(start, "attempt-started") and run.exit_code == 0):
            return True
        has_started_over = _entries(start, "snapshot") and _entries(job.runs, "snapshot")  # The folder was emptied.
        is_live = last[0].state == "running" and last[0].ended > run.started - 10
        return is_same and not (has_finished or has_started_over or is_live)
    saved = [save["path"] for save in _entries(job.runs, "checkpoint")]
    loaded = (entry["path"] for entry in _entries(start, "loaded"))  # A framework may load from a nameless stream.
    # The last save before a kill may be missing from the record.
    return is_same and not has_finished and any(not path or name_like(path, s) for path in loaded for s in saved)


def _keys(run: RecordedRun) -> Iterator[object]:
    """What a run must share with an earlier one in order to continue it."""
    if folder := run.invocation.get("resume"):
        yield folder
    else:
        if run.scheduled:
            yield _scheduler_key(run), _command(run)
        yield run.directory, _command(run)


def _entries(runs: Iterable[RecordedRun], kind: str) -> list[Entry]:
    return [entry for run in runs for entry in run.of_kind(kind)]


def _command(run: RecordedRun) -> tuple[str, ...]:
    return tuple(without_placement(run.command))


def _scheduler_key(run: RecordedRun) -> tuple[str, str] | None:
    return (run.scheduled["cluster"], run.scheduled["id"]) if run.scheduled else None


def _step(run: RecordedRun) -> object:
    """Name the `srun` that started this run beside others, if one did."""
    job = run.scheduled
    return (_scheduler_key(run), job["restarts"], job["step"]) if job and job["tasks"] > 1 else None


def _group(run: RecordedRun) -> str | None:
    """Name the process group that the run's ranks have joined, if it spans several nodes."""
    return next((entry["key"] for entry in run.of_kind("group")), None)


def _place(run: RecordedRun) -> object:
    return run.host, run.command, run.invocation.get("variables")


def _has_several_nodes(run: RecordedRun) -> bool:
    variables = (f"{name}={value}" for name, value in run.invocation.get("variables", {}).items() if value != "1")
    return _SEVERAL_NODES.search(" ".join([*variables, *run.command])) is not None
