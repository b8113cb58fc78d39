"""Warn, once for each resource, before the job runs out of it."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from torchward import causes
from torchward.causes.storage import keep_fewer, largest_files, spill
from torchward.findings import Finding, Fix
from torchward.findings.units import count, format_size, format_time
from torchward.host.disks.mounts import Space, space_at
from torchward.host.disks.room import with_disk_facts
from torchward.host.platforms import current_platforms
from torchward.record import gauges
from torchward.record.gauges import Reading, format_amount, split_name
from torchward.supervisor.watch.sampler import Sample
from torchward.supervisor.watch.saves import DiskForecast, Save, SaveHistory
from torchward.supervisor.watch.trend import GaugeHistory, LeakThreshold, SteadyGrowth

_LIKELY_AFTER_CHECKPOINTS = 6
_LIKELY_AFTER_SECONDS = 600
_MIN_JOB_SHARE = 0.5  # The job is blamed if it caused this fraction of the growth.

# Jobs are given about as much memory as they need, so filling most of it at start-up is normal. Ulimits are looser.
_STRICT_THRESHOLDS = (LeakThreshold(seconds=600, share=0.75), LeakThreshold(seconds=5, share=0.9))
_EARLY_THRESHOLDS = (LeakThreshold(seconds=600, share=0.5), LeakThreshold(seconds=3, share=0.75))


@dataclass(frozen=True)
class _LeakKind:
    cause: str
    event: str
    thresholds: tuple[LeakThreshold, ...] = _STRICT_THRESHOLDS


_LEAK_KINDS = {
    gauges.CGROUP_MEMORY: _LeakKind("oom-killed", "the job reaches its memory limit"),
    gauges.MACHINE_MEMORY: _LeakKind("oom-killed", "the machine's memory is full"),
    gauges.ADDRESS_SPACE: _LeakKind("host-oom", "{which} reaches its memory limit (ulimit -v)", _EARLY_THRESHOLDS),
    gauges.DESCRIPTORS: _LeakKind("fd-exhausted", "{which} can open no more files", _EARLY_THRESHOLDS),
    gauges.SHM: _LeakKind("shm-exhausted", "/dev/shm is full"),
    gauges.DISK: _LeakKind("disk-full", "{which} is full"),
    gauges.INODES: _LeakKind("inodes-exhausted", "{which} runs out of inodes"),
}


class Forecaster:
    def __init__(self) -> None:
        self._histories: dict[str, GaugeHistory] = defaultdict(GaugeHistory)
        self._saves: dict[str, SaveHistory] = defaultdict(SaveHistory)
        self._warned: set[tuple[str, str]] = set()

    @property
    def undecided(self) -> bool:
        """Whether measuring the disks again may produce a warning."""
        return any(history.undecided for history in self._saves.values())

    def restart(self) -> None:
        """Forget the trends for a new attempt. The history of saves stays, because the disks are the same."""
        self._histories.clear()

    def from_disks(self, saves: Iterable[tuple[str, Save]], spaces: Mapping[str, Space], now: float) -> list[Finding]:
        """Return new warnings. `saves` holds the saves since the last call, each with the name of its disk."""
        for mount, save in saves:
            self._saves[mount].add(save)
        warnings = []
        for mount, history in self._saves.items():
            key = _LEAK_KINDS[gauges.DISK].cause, mount
            wanted = mount in spaces and key not in self._warned
            if wanted and (forecast := history.observe(spaces[mount].free, now)):
                self._warned.add(key)
                # The disk's name may be another mount point of it than the one that holds the checkpoints.
                place = space_at(os.path.dirname(history.last_path)).mount
                warnings.append(checkpoint_warning(place, history.last_path, forecast))
        return warnings

    def from_sample(self, sample: Sample) -> list[Finding]:
        for name, reading in sample.gauges.items():
            self._histories[name].add(sample.time, reading.used)
        return list(self._leaks(sample))

    def _leaks(self, sample: Sample) -> Iterator[Finding]:
        for name, reading in sample.gauges.items():
            resource, which = split_name(name)
            if (kind := _LEAK_KINDS.get(resource)) is None or (kind.cause, which) in self._warned:
                continue
            if resource == gauges.DISK and which in self._saves and self._saves[which].growing:
                continue  # `from_disks` judges this disk, because the job may still delete old checkpoints.
            growth = self._histories[name].leak(reading.limit, kind.thresholds)
            if growth and (resource != gauges.MACHINE_MEMORY or self._job_caused(growth)):
                self._warned.add((kind.cause, which))
                yield leak_warning(resource, str(sample.holders.get(name, which)), reading, growth)

    def _job_caused(self, growth: SteadyGrowth) -> bool:
        job = self._histories.get(gauges.JOB_MEMORY)
        return (
            job is not None and job.rise_since(growth.since.time) >= _MIN_JOB_SHARE * growth.per_second * growth.seconds
        )


def checkpoint_warning(mount: str, path: str, forecast: DiskForecast) -> Finding:
    time_left = format_time((forecast.fits + 1) * forecast.seconds)
    if forecast.fits:
        summary = f"At this rate {mount} is full after {count(forecast.fits, 'more checkpoint')}, in about {time_left}."
    else:
        summary = f"At this rate {mount} has no room for the next checkpoint, in about {time_left}."
    situation = with_disk_facts(causes.Situation(current_platforms(), path, mount, forecast.size, forecast.free))
    if not os.path.lexists(path):  # The job has renamed it, so its series is not known.
        situation = replace(situation, kept=None)
    piles_up = situation.kept is None or situation.kept > 1
    own = min(forecast.size, forecast.step) if piles_up else 0
    step, free = format_size(forecast.step), format_size(forecast.free)
    sure = forecast.kept >= _LIKELY_AFTER_CHECKPOINTS
    if own >= _MIN_JOB_SHARE * forecast.step:
        details = [f"the last {forecast.kept} took {format_size(own)} each; {free} is free"]
        if not sure and forecast.fits:
            details.append(
                "No space has been freed so far. If the job is about to delete old checkpoints, all is well."
            )
        oldest_first = situation.shell("ls {checkpoints}" if situation.on("windows") else "ls -lhtr {checkpoints}")
        fixes = [Fix("Move or delete older checkpoints; the job need not stop.", oldest_first), *keep_fewer(situation)]
    else:
        whose = f"only {format_size(own)} of that is this job's checkpoint" if own else "this job keeps only one"
        details = [f"it loses {step} from one checkpoint to the next, but {whose}; {free} is free"]
        fixes = [Fix(f"Find what else is writing to {mount}, and stop it or make room.", largest_files(situation))]
    return causes.finding(
        "disk-full",
        summary,
        confidence="likely" if sure else "possible",
        severity="warning",
        details=details,
        fixes=[*fixes, *spill(situation)],
        catalogue_fixes=False,
    )


def leak_warning(resource: str, which: str, reading: Reading, growth: SteadyGrowth) -> Finding:
    kind = _LEAK_KINDS[resource]
    before, used, limit = (format_amount(resource, amount) for amount in (growth.since.low, *reading))
    mount = which if resource in (gauges.DISK, gauges.INODES) else None
    situation = causes.Situation(current_platforms(), mount=mount, available=None if mount else reading.limit)
    return causes.finding(
        kind.cause,
        f"At this rate {kind.event.format(which=which)} in about {format_time(growth.seconds_left)}.",
        confidence="likely" if growth.seconds >= _LIKELY_AFTER_SECONDS else "possible",
        severity="warning",
        situation=with_disk_facts(situation) if mount else situation,
        details=[f"use has grown steadily for {format_time(growth.seconds)}, from {before} to {used} of {limit}"],
    )
