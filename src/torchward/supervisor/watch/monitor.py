"""Sample a job's resources from outside it, for the record and for early warnings."""

import os
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from torchward.diagnosis.rank.observations import NEARLY_FULL, MemoryFacts
from torchward.findings import Finding
from torchward.findings.debug import debug
from torchward.host.oom_counters import OomCounters
from torchward.record.gauges import CGROUP_MEMORY, Reading
from torchward.record.writer import RecordWriter
from torchward.supervisor.watch.disks import Disks, disk_gauges
from torchward.supervisor.watch.forecasts import Forecaster
from torchward.supervisor.watch.group_kill import GroupKillWatch
from torchward.supervisor.watch.kills import OomKillTracker
from torchward.supervisor.watch.pace import Pace
from torchward.supervisor.watch.sampler import Sampler
from torchward.supervisor.watch.saves import Save

_SAMPLES_CORE_SHARE = 0.003
_DISKS_CORE_SHARE = 0.002
_SHORTEST_INTERVAL, _LONGEST_INTERVAL, _SAMPLES_PER_AGE = 0.35, 2.0, 20
_WAIT_SECONDS = 0.1
_MOST_WAITING_SAVES = 100_000

T = TypeVar("T")


class Monitor:
    """Samples the attempts of one run. No method raises.

    Samples are taken in a thread, because a dead file server or GPU can block a system call forever. `root` is the
    folder that holds /proc and /sys.
    """

    def __init__(self, record: RecordWriter, checkpoint_dir: str | None, root: str = "/") -> None:
        self._record = record
        self._root = root
        self._folders = [*filter(None, [checkpoint_dir]), os.curdir, os.environ.get("TMPDIR") or "/tmp"]
        self._disks = Disks()
        self._forecaster = Forecaster()
        self._group_kill = GroupKillWatch(record, root)
        self._attempt: _WatchedAttempt | None = None
        self._saves: deque[Save] = deque(maxlen=_MOST_WAITING_SAVES)
        self._warnings: deque[Finding] = deque()
        self._samples_pace, self._disks_pace = Pace(_SAMPLES_CORE_SHARE), Pace(_DISKS_CORE_SHARE)
        self._thread: threading.Thread | None = None

    def watch(self, pid: int, before: OomCounters | None = None) -> None:
        """Start sampling a new attempt, whose main process is `pid`. A kill may have come since `before` it started."""
        self._attempt = None
        with _failure_ignored("starting to sample"):
            self._attempt = _WatchedAttempt(pid, self._root, before)
            self._forecaster.restart()

    def saved(self, path: str, size: int, seconds: float) -> None:
        """Record that a checkpoint, or one of its files, has been saved."""
        with _failure_ignored("recording a save"):
            now = time.monotonic()
            self._saves.append(Save(os.fspath(path), int(size), now - seconds, now))

    def sample(self) -> list[Finding]:
        """Take a sample if one is due, and return the new warnings."""
        with _failure_ignored("a sample"):
            if self._attempt is not None and not (self._thread and self._thread.is_alive()):
                self._start_sample(self._attempt)
        with _failure_ignored("watching the cgroup"):
            self._warnings += self._group_kill.check()
        self._record.tick()
        return list(_drain(self._warnings))

    def memory_facts(self, got_sigkill: bool = False) -> MemoryFacts | None:
        """Return the state of memory for the attempt that has just ended, or None if it was not measured."""
        with _failure_ignored("reading the OOM kill counters"):
            if self._thread is not None:
                self._thread.join(10 * _WAIT_SECONDS)
            if (attempt := self._attempt) is not None:
                cgroup = attempt.sampler.cgroup()
                facts = attempt.kills.facts(time.monotonic(), attempt.sampler.kill_counts(cgroup), cgroup, got_sigkill)
                if facts.kill and facts.limit_file and facts.kill.peak and facts.kill.peak.share >= NEARLY_FULL:
                    self._record.note("sample", gauges={CGROUP_MEMORY: facts.kill.peak})  # The samples may miss it.
                return facts
        return None

    def _start_sample(self, attempt: "_WatchedAttempt") -> None:
        full = time.monotonic() >= attempt.next_sample and self._samples_pace.allows()
        if full or ((self._saves or self._forecaster.undecided) and self._disks_pace.allows()):
            self._thread = threading.Thread(target=self._take_sample, args=(attempt, full), daemon=True)
            self._thread.start()
            self._thread.join(_WAIT_SECONDS)

    def _take_sample(self, attempt: "_WatchedAttempt", full: bool) -> None:
        with _failure_ignored("a sample"):
            if not full:
                with self._disks_pace.charging():
                    after_save = bool(self._saves)
                    disks = self._sample_disks()
                    if after_save:
                        self._record.note("sample", gauges=disks)
            elif not attempt.sampled:  # The first sample lists all processes and loads the GPU driver.
                self._sample_everything(attempt)
            else:
                with self._samples_pace.charging():
                    self._sample_everything(attempt)
                attempt.sampler.tree.measure_sharing()

    def _sample_disks(self) -> dict[str, Reading]:
        for folder in self._folders:
            self._disks.watch(folder)
        saves = [(m, save) for save in _drain(self._saves) if (m := self._disks.watch(os.path.dirname(save.path)))]
        spaces = self._disks.read()
        self._warnings += self._forecaster.from_disks(saves, spaces, time.monotonic())
        return disk_gauges(spaces.items())

    def _sample_everything(self, attempt: "_WatchedAttempt") -> None:
        attempt.schedule()
        sample = attempt.sampler.sample(self._sample_disks())
        self._warnings += attempt.kills.add(sample)
        self._record.note("sample", gauges=sample.gauges)
        self._warnings += self._forecaster.from_sample(sample)


class _WatchedAttempt:
    def __init__(self, pid: int, root: str, before: OomCounters | None) -> None:
        self.sampler = Sampler(pid, root)
        self.kills = OomKillTracker(*self.sampler.at_start(before), pid)
        self.started = self.next_sample = time.monotonic()
        self.sampled = False

    def schedule(self) -> None:
        """Set the time of the next sample. A young job is sampled more often, since it may end within seconds."""
        now = time.monotonic()
        interval = (now - self.started) / _SAMPLES_PER_AGE
        self.next_sample = now + min(max(interval, _SHORTEST_INTERVAL), _LONGEST_INTERVAL)
        self.sampled = True


@contextmanager
def _failure_ignored(what: str) -> Iterator[None]:
    """A failure of the monitor must never stop the job."""
    try:
        yield
    except Exception as error:
        debug("the monitor skipped %s: %r", what, error)


def _drain(queue: deque[T]) -> Iterator[T]:
    """Pop the items that are in the queue now. Another thread may append meanwhile."""
    return (queue.popleft() for _ in range(len(queue)))
