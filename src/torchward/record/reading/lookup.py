"""Finds the job that the user means: by its row in `runs`, its record, its checkpoints or its log."""

import errno
import os
from dataclasses import replace

from torchward.record import index
from torchward.record.reading.history import RecordedJob, read_jobs
from torchward.record.reading.reader import UnreadableRecord, find_journal, read_header, read_run
from torchward.storage.locations import is_url

_NO_RUNS = "no run has been recorded yet: start one with `torchward run -- COMMAND`"


def known_journals(record: str | None) -> list[str]:
    """List the journals in the folder `record`, or else all of this user's."""
    return index.journals_under(record) if record else index.all_journals()


def no_runs(record: str | None) -> str:
    return f"{record} holds no record of a run" if record else _NO_RUNS


def find_job(name: str | None, record: str | None = None) -> RecordedJob:
    """Return the newest job that `name` stands for, with all its samples. `record` is the only folder to look in.

    A record stands for its job as it was at the end of that run.

    Raises:
        UnreadableRecord: There is no such job.
        OSError: `name` cannot be read.
    """
    known = known_journals(record)
    if not name:
        job = _first(read_jobs(known), no_runs(record))
    elif journals := _journals_at(name):
        job = _job_of(journals, known) or RecordedJob([[read_run(find_journal(name))]])  # Or say why it is unreadable.
    elif os.path.exists(name) and not (os.path.isfile(name) or os.path.isdir(name)):  # A pipe can be read only once.
        return RecordedJob([[read_run(name)]])
    elif name.replace("_", "").isdecimal() and name.isascii() and len(name) < 20:
        job = _numbered(name, read_jobs(known), record)
    else:
        job = _using(name, read_jobs(known))
    return replace(job, starts=[[read_run(run.path) for run in start] for start in job.starts])


def _journals_at(path: str) -> list[str]:
    if os.path.isdir(path):
        return index.journals_under(path)
    if os.path.isfile(path):
        try:
            return [read_header(find_journal(path)).path]
        except UnreadableRecord:
            if path.endswith(".jsonl"):
                raise
    return []


def _job_of(journals: list[str], known: list[str]) -> RecordedJob | None:
    """The job's other runs may lie beside these, or anywhere that `runs` knows."""
    jobs = read_jobs([*known, *index.journals_beside(journals[0]), *journals])  # Of two copies, the later is read.
    if (job := next((job for job in jobs if any(run.path in journals for run in job.runs)), None)) is None:
        return None
    named = [number for number, start in enumerate(job.starts, 1) if any(run.path in journals for run in start)]
    if not named or named[-1] == len(job.starts):
        return job
    return RecordedJob(job.starts[: named[-1]], continued_in=job.starts[-1][0].path)


def _numbered(name: str, jobs: list[RecordedJob], record: str | None) -> RecordedJob:
    if name.isdecimal() and 1 <= int(name) <= len(jobs):
        return jobs[int(name) - 1]
    scheduled = (job for job in jobs if any(run.scheduled.get("id") == name for run in job.runs))
    using = (job for job in jobs if os.path.isdir(name) and job.uses(name))
    problem = f"there is no row or Slurm job {name}: `torchward runs` lists rows 1 to {len(jobs)}"
    return _first([*scheduled, *using], problem if jobs else no_runs(record))


def _using(path: str, jobs: list[RecordedJob]) -> RecordedJob:
    real = os.path.realpath(path)
    for matches in (
        lambda job: job.uses(path),
        lambda job: any(real in (run.directory, *run.invocation.get("outputs", ())) for run in job.runs),
    ):
        if job := next(filter(matches, jobs), None):
            return job
    if os.path.isdir(path) or is_url(path):
        raise UnreadableRecord(f"{path} holds no record of a run, and no run that `torchward runs` lists saved there")
    if not os.path.exists(path):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
    raise UnreadableRecord(f"{path} is not a record of `torchward run`, nor a checkpoint or the log of a recorded run")


def _first(jobs: list[RecordedJob], problem: str) -> RecordedJob:
    if not jobs:
        raise UnreadableRecord(problem)
    return jobs[0]
