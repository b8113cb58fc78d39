"""Finds the recorded run that wrote a log: by the file's path, or for a copy by its last lines."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress

from torchward.record.masking import mask_text
from torchward.record.reading.reader import RecordedRun, UnreadableRecord, read_run
from torchward.record.tail import OutputTail

_COMPARED_LINES = 3
_FEWEST_CHARACTERS = 30  # Less than this occurs in any log.
_SLACK_SECONDS = 300  # A batch script may print more after `run`, and a file server has its own clock.


def journal_of_log(logs: Mapping[str, bytes], journals: Iterable[str]) -> str | None:
    """Return the newest of `journals` whose run wrote one of the logs. `logs` has each one's end, by its path."""
    runs, written = [], {}
    for journal in sorted(journals, key=os.path.basename, reverse=True):
        with suppress(OSError, UnreadableRecord):
            runs.append(read_run(journal, brief=True))
    for path in logs:
        with suppress(OSError):
            written[os.path.realpath(path)] = os.path.getmtime(path)
    if run := next((run for run in runs if _wrote_to(run, written)), None):
        return run.path
    ends = list(map(_last_lines, logs.values()))
    return next((run.path for run in runs if any(_ends_alike(run, end) for end in ends)), None)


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
