"""Finds the recorded job that wrote a log: by the file's path, or for a copy by its last lines."""

import os
from collections.abc import Mapping
from contextlib import suppress

from torchward.record import index
from torchward.record.history import RecordedJob, read_jobs
from torchward.record.masking import mask_text
from torchward.record.reader import RecordedRun
from torchward.record.tail import OutputTail

_COMPARED_LINES = 3
_FEWEST_CHARACTERS = 30  # Less than this occurs in any log.
_SLACK_SECONDS = 300  # A batch script may print more after `run`, and a file server has its own clock.


def job_that_wrote(logs: Mapping[str, bytes], record: str | None) -> RecordedJob | None:
    """Return the newest such job. `logs` has the end of each file, by its path. `record` is another folder to try."""
    jobs = read_jobs([*index.all_journals(), *(index.journals_under(record) if record else [])])
    written: dict[str, float] = {}
    for path in logs:
        with suppress(OSError):
            written[os.path.realpath(path)] = os.path.getmtime(path)
    if job := next((job for job in jobs if any(_wrote_to(run, written) for run in job.runs)), None):
        return job
    ends = [_last_lines(data) for data in logs.values()] if jobs else []
    return next((job for job in jobs if any(_ends_alike(run, end) for run in job.runs for end in ends)), None)


def _wrote_to(run: RecordedRun, written: dict[str, float]) -> bool:
    """Another command may have used the file since. The job of a `run` that was killed may have gone on writing."""
    latest = run.ended + _SLACK_SECONDS if run.report else float("inf")
    outputs = run.invocation.get("outputs", ())
    return any(run.started - _SLACK_SECONDS <= written.get(path, -1) <= latest for path in outputs if path in written)


def _ends_alike(run: RecordedRun, log: list[str]) -> bool:
    """A record may lack the last seconds of the output, and a log what was still in the job's buffer."""
    own = [list(filter(str.strip, lines)) for lines in (run.log, run.stdout)]
    return any(_ends_within(lines, log) or _ends_within(log, lines) for lines in own)


def _ends_within(lines: list[str], others: list[str]) -> bool:
    end = set(lines[-_COMPARED_LINES:])
    return len(end) > 1 and sum(map(len, end)) >= _FEWEST_CHARACTERS and end <= set(others)


def _last_lines(data: bytes) -> list[str]:
    tail = OutputTail()
    tail.add(data)
    return list(filter(str.strip, mask_text("\n".join(tail.take())).split("\n")))
