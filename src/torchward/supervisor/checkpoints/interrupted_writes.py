"""Repairing the files that a killed job was writing, after each attempt and before the first."""

import itertools
import os
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress

from torchward.storage import journal, places, tempfiles
from torchward.supervisor.context import RunContext
from torchward.supervisor.options import RunOptions

# The limits of the search that stands in for a lost index.
_DEPTH = 3
_ENTRIES_PER_FOLDER = 2000
_SECONDS = 0.25


def recover_files(context: RunContext, *, first: bool) -> None:
    """Settle every abandoned write, and say what was done.

    A new container has lost the journal's index along with its home folder. So the first call also searches the working
    folder and the folders that the command names.
    """
    with context.console.optional("recovering interrupted saves"):
        is_index_lost = first and not journal.has_index()
        found = job_folders(context.options, guess=is_index_lost)
        folders = [folder for folder, names in found if any(name.endswith(tempfiles.JOURNAL_SUFFIX) for name in names)]
        if folders or journal.has_entries():
            from torchward.guard.recovery import recover

            for sentence in recover(folders):
                context.console.say(sentence)
        for place in places.for_safety():
            tempfiles.sweep(os.path.join(place, places.COPIES))


def job_folders(options: RunOptions, *, guess: bool) -> Iterator[tuple[str, list[str]]]:
    """Yield `--checkpoint-dir` and the folders under it, each with its first names, in a bounded time.

    With `guess`, also search the working folder and the folders that the command names.
    """
    guesses = [*(word.rpartition("=")[2] for word in options.command[1:]), os.curdir] if guess else []
    roots = [os.path.abspath(root) for root in (options.checkpoint_dir or "", *guesses) if os.path.isdir(root)]
    queue, deadline = deque((root, 0) for root in roots), time.monotonic() + _SECONDS
    while queue and time.monotonic() < deadline:
        folder, depth = queue.popleft()
        with suppress(OSError), os.scandir(folder) as listing:
            entries = list(itertools.islice(listing, _ENTRIES_PER_FOLDER))
            yield folder, [entry.name for entry in entries]
            if depth < _DEPTH:
                visible = (entry for entry in entries if not entry.name.startswith((".", "__")))
                queue.extend((entry.path, depth + 1) for entry in visible if entry.is_dir())
