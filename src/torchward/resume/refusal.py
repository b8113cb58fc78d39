"""Ending a job without running any more of the script: after a refusal, or at the end of a drill."""

import os
import sys
import time
from contextlib import suppress
from typing import NoReturn

from torchward.record import channel, events
from torchward.resume import files
from torchward.resume.notes import SnapshotNotes
from torchward.resume.protocol import REFUSED_EXIT_CODE

_SECONDS_FOR_RUN = 0.3  # `run` uses them to end a shell script before it goes on to its next line.
_MAX_DIFFERENCES = 12


def refuse(
    saved: SnapshotNotes | None, path: str | None, reason: str, differences: list[str], *, can_accept: bool
) -> NoReturn:
    if (more := len(differences) - _MAX_DIFFERENCES) > 0:
        differences = [*differences[:_MAX_DIFFERENCES], f"and {more:,} more"]
    weights = [[name] for name in saved.weights] if saved else []
    step = saved.step if saved else None
    leave(events.ResumeRefused(step, reason, differences, path, weights, can_accept), REFUSED_EXIT_CODE)


def leave(event: events.JobEvent | None, code: int) -> NoReturn:
    """Send a last event and exit. The script's `finally` blocks and exit handlers might write files."""
    files.refuse()
    flush_output()
    if event is not None:
        channel.send(event)
    time.sleep(_SECONDS_FOR_RUN)
    for child in sys.modules["multiprocessing"].active_children() if "multiprocessing" in sys.modules else ():
        child.terminate()
    os._exit(code)


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):  # The script may have replaced or closed it.
            stream.flush()
