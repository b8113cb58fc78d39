"""`--restarts` on a script that does not resume: keeping the earlier attempt's checkpoints, and saying so."""

import json
import os
import re
from contextlib import suppress

from torchward import formats
from torchward.findings import printable
from torchward.guard.keep import EARLIER_VARIABLE
from torchward.host.disks.mounts import nearest_existing
from torchward.host.disks.writers import are_visible
from torchward.record import events
from torchward.storage import folders, locations
from torchward.storage.locations import Entry
from torchward.storage.quarantine import keep_copy
from torchward.supervisor.checkpoints.last_good import LARGEST_VERIFIED
from torchward.supervisor.process.console import Console

_MOST_SERIES = 8
_MOST_PER_SERIES = 20
_LARGEST_FOLDER = 5000  # A folder with more names holds a data set.
_CLOCK_SLACK_SECONDS = 2  # File systems round times, and a file server has its own clock.


class EarlierWork:
    """The checkpoints that this `run` has seen written, as one restarted attempt finds them.

    Args:
        saved: The paths of the saves that were reported. A script may have renamed them since.
        other_folders: Other folders in which checkpoints may have been written.
        since: When the first attempt started.
    """

    def __init__(self, saved: list[str], other_folders: list[str], since: float, console: Console) -> None:
        self._console = console
        self._resumed = self._told = False
        self._keep: list[Entry] = []
        models: list[str] = []
        others: list[str] = []
        for series in _series(saved, other_folders, since):
            holds = None
            if series[0].size <= LARGEST_VERIFIED:
                with suppress(OSError):
                    holds = formats.verify(series[0].path).holds
            if holds != "data":
                self._keep.insert(0 if holds and "model" in holds else len(self._keep), series[0])
                (others if holds is None else models).extend(entry.path for entry in series)
        self._read = models or others
        # A shell's `rm` is invisible to the guard, but an open file outlives it. NFS would make that `rm` fail.
        local = [entry.path for entry in self._keep if not entry.is_folder and are_visible(entry.path)]
        self._held = {os.path.realpath(path): os.open(path, os.O_RDONLY) for path in local}

    def environment(self) -> dict[str, str]:
        keep = {os.path.realpath(entry.path): os.stat(entry.path).st_mtime_ns for entry in self._keep}
        read = sorted({*map(os.path.realpath, self._read)})
        return {EARLIER_VARIABLE: json.dumps({"read": read, "keep": keep}) if keep else ""}

    def on_event(self, event: events.JobEvent) -> None:
        match event:
            case events.EarlierCheckpointRead():
                self._resumed = True
                self._release(*self._held)
            case events.EarlierCheckpointKept(_, copy) if self._resumed:  # Another process of the job did the reading.
                folders.remove(copy)
            case events.SaveFinished():
                self._keep_deleted()
            case events.EarlierCheckpointKept(path, copy):
                self._release(path)
                self._say(f"The earlier {printable(path)} is kept as {printable(copy)}")

    def conclude(self, *, saved: bool) -> None:
        """At the end of an attempt that overwrote nothing, say if its saves began again from the start."""
        self._keep_deleted()
        self._release(*self._held)
        if saved and self._keep and not (self._resumed or self._told):
            self._say(f"The newest checkpoint of the earlier attempt is still at {printable(self._keep[0].path)}")

    def _keep_deleted(self) -> None:
        for path in [path for path, fd in self._held.items() if os.fstat(fd).st_nlink == 0]:
            with self._console.optional("keeping the earlier attempt's checkpoints"):
                name = os.path.join(nearest_existing(os.path.dirname(path)), os.path.basename(path))
                copy = keep_copy(f"/proc/self/fd/{self._held[path]}", named_after=name, independent=True)
                self._say(f"The earlier {printable(path)} is kept as {printable(copy)}")
            self._release(path)

    def _release(self, *paths: str) -> None:
        for path in paths:
            if path in self._held:
                os.close(self._held.pop(path))

    def _say(self, where: str) -> None:
        if not self._told:
            self._console.say("the job started over: it read no checkpoint of its earlier attempt.")
        self._told = True
        self._console.say(where)


def _series(saved: list[str], other_folders: list[str], since: float) -> list[list[Entry]]:
    """Group checkpoints whose names differ only in numbers. The groups and their members come newest first."""
    local = [path for path in saved if not locations.is_url(path)]
    found: dict[str, Entry] = {}
    for folder in {*map(os.path.dirname, local), *other_folders}:
        with suppress(OSError):
            if folder in other_folders and len(os.listdir(folder)) > _LARGEST_FOLDER:
                continue
            recent = (entry for entry in locations.entries(folder) if entry.modified >= since - _CLOCK_SLACK_SECONDS)
            found |= {
                entry.path: entry
                for entry in recent
                if entry.path in local or (not entry.is_folder and formats.may_be_checkpoint(entry.name))
            }
    groups: dict[str, list[Entry]] = {}
    for entry in sorted(found.values(), key=lambda entry: entry.modified, reverse=True):
        groups.setdefault(re.sub(r"[\d.]*\d", "#", entry.path), []).append(entry)
    return [group[:_MOST_PER_SERIES] for group in groups.values()][:_MOST_SERIES]
