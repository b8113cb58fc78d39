"""Watching a job from outside: samples for the record, warnings in time, and the verdict on a kill."""

import os
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import TypeVar

from torchward.findings import Finding
from torchward.record.gauges import Reading
from torchward.record.writer import RecordWriter
from torchward.supervisor.watch import verdict
from torchward.supervisor.watch.disks import Disks, disk_gauges
from torchward.supervisor.watch.forecasts import Forecaster
from torchward.supervisor.watch.kills import KillLog
from torchward.supervisor.watch.pace import Pace
from torchward.supervisor.watch.sampler import Sampler
from torchward.supervisor.watch.saves import Save

_SAMPLES_CORE_SHARE = 0.003
_DISKS_CORE_SHARE = 0.002
_SHORTEST_INTERVAL, _LONGEST_INTERVAL, _SAMPLES_PER_AGE = 0.35, 2.0, 20
_PATIENCE_SECONDS = 0.1
_MOST_WAITING_SAVES = 100_000

T = TypeVar("T")


class Monitor:
    """One per run; none of its methods raises. `root` is where /proc and /sys are found, for the memory's limits.

    Each look is taken in a thread, since a dead file server or GPU holds a system call for ever.
    `acquittal` is a sentence for the user, if the last `explain_kill` cleared memory of a SIGKILL.
    """

    def __init__(self, record: RecordWriter, checkpoint_dir: str | None, root: str = "/") -> None:
        self.acquittal: str | None = None
        self._record = record
        self._root = root
        self._folders = [*filter(None, [checkpoint_dir]), os.curdir, os.environ.get("TMPDIR") or "/tmp"]
        self._disks = Disks()
        self._forecaster = Forecaster()
        self._attempt: _Attempt | None = None
        self._saves: deque[Save] = deque(maxlen=_MOST_WAITING_SAVES)
        self._warnings: deque[Finding] = deque()
        self._samples_pace, self._disks_pace = Pace(_SAMPLES_CORE_SHARE), Pace(_DISKS_CORE_SHARE)
        self._look: threading.Thread | None = None

    def watch(self, pid: int) -> None:
        """An attempt has started, as process `pid`."""
        self._attempt = None
        with suppress(Exception):
            self._attempt = _Attempt(pid, self._root)
            self._forecaster.restart()

    def saved(self, path: str, size: int, seconds: float) -> None:
        """A checkpoint, or one file of it, is whole."""
        with suppress(Exception):
            now = time.monotonic()
            self._saves.append(Save(os.fspath(path), int(size), now - seconds, now))

    def sample(self) -> list[Finding]:
        """Take a sample if one is due, and return the new warnings."""
        with suppress(Exception):
            if self._attempt is not None and not (self._look and self._look.is_alive()):
                self._start_look(self._attempt)
        self._record.tick()
        return list(_drained(self._warnings))

    def explain_kill(self, exit_code: int, findings: Sequence[Finding]) -> list[Finding]:
        """The `findings` of an attempt that has just failed, set right by what is known of its memory."""
        self.acquittal = None
        with suppress(Exception):
            if self._look is not None:
                self._look.join(10 * _PATIENCE_SECONDS)
            if (attempt := self._attempt) is not None:
                cgroup = attempt.sampler.cgroup()
                facts = attempt.kills.facts(time.monotonic(), attempt.sampler.kill_counts(cgroup), cgroup)
                self.acquittal = verdict.acquittal(exit_code, findings, facts)
                return verdict.corrected(exit_code, findings, facts)
        return list(findings)

    def _start_look(self, attempt: "_Attempt") -> None:
        whole = time.monotonic() >= attempt.next_sample and self._samples_pace.allows()
        if whole or ((self._saves or self._forecaster.undecided) and self._disks_pace.allows()):
            self._look = threading.Thread(target=self._take_look, args=(attempt, whole), daemon=True)
            self._look.start()
            self._look.join(_PATIENCE_SECONDS)

    def _take_look(self, attempt: "_Attempt", whole: bool) -> None:
        with suppress(Exception):
            if not whole:
                with self._disks_pace.charging():
                    after_save = bool(self._saves)
                    disks = self._look_at_disks()
                    if after_save:
                        self._record.note("sample", gauges=disks)
            elif not attempt.sampled:  # Not charged: it meets every process of the machine, and loads the GPU's driver.
                self._look_at_all(attempt)
            else:
                with self._samples_pace.charging():
                    self._look_at_all(attempt)
                attempt.sampler.tree.measure_sharing()

    def _look_at_disks(self) -> dict[str, Reading]:
        for folder in self._folders:
            self._disks.watch(folder)
        saves = [(m, save) for save in _drained(self._saves) if (m := self._disks.watch(os.path.dirname(save.path)))]
        spaces = self._disks.read()
        self._warnings += self._forecaster.from_disks(saves, spaces, time.monotonic())
        return disk_gauges(spaces.items())

    def _look_at_all(self, attempt: "_Attempt") -> None:
        attempt.schedule()
        sample = attempt.sampler.sample(self._look_at_disks())
        attempt.kills.add(sample)
        self._record.note("sample", gauges=sample.gauges)
        self._warnings += self._forecaster.from_sample(sample)


class _Attempt:
    def __init__(self, pid: int, root: str) -> None:
        self.sampler = Sampler(pid, root)
        cgroup = self.sampler.cgroup()
        self.kills = KillLog(self.sampler.kill_counts(cgroup), cgroup)
        self.started = self.next_sample = time.monotonic()
        self.sampled = False

    def schedule(self) -> None:
        """A young job is sampled more often, since all of it may be over in seconds."""
        now = time.monotonic()
        interval = (now - self.started) / _SAMPLES_PER_AGE
        self.next_sample = now + min(max(interval, _SHORTEST_INTERVAL), _LONGEST_INTERVAL)
        self.sampled = True


def _drained(queue: deque[T]) -> Iterator[T]:
    """Safe while another thread appends."""
    return (queue.popleft() for _ in range(len(queue)))
