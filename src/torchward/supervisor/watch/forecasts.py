"""Warnings of what will run out, each given once."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from torchward import causes
from torchward.findings import Finding, Fix
from torchward.findings.units import count, format_size, format_time
from torchward.host.mounts import Space
from torchward.host.platforms import current_platforms
from torchward.record import gauges
from torchward.record.gauges import Reading, format_amount, split_name
from torchward.supervisor.watch.sampler import Sample
from torchward.supervisor.watch.saves import Outlook, Save, SaveHistory
from torchward.supervisor.watch.trend import Growth, History, Proof

_SURE_AFTER_CHECKPOINTS = 6
_SURE_AFTER_SECONDS = 600
_JOBS_PART = 0.5  # Of the growth of the machine's memory, for the job to be blamed.

# Jobs are given about as much memory as they need, so filling most of it at start-up is normal. Ulimits are looser.
_SLOW_TO_BLAME = (Proof(seconds=600, share=0.75), Proof(seconds=5, share=0.9))
_QUICK_TO_BLAME = (Proof(seconds=600, share=0.5), Proof(seconds=3, share=0.75))


@dataclass(frozen=True)
class _Kind:
    cause: str
    event: str
    proofs: tuple[Proof, ...] = _SLOW_TO_BLAME


_KINDS = {
    gauges.CGROUP_MEMORY: _Kind("oom-killed", "the job reaches its memory limit"),
    gauges.MACHINE_MEMORY: _Kind("oom-killed", "the machine's memory is full"),
    gauges.ADDRESS_SPACE: _Kind("host-oom", "{which} reaches its memory limit (ulimit -v)", _QUICK_TO_BLAME),
    gauges.DESCRIPTORS: _Kind("fd-exhausted", "{which} can open no more files", _QUICK_TO_BLAME),
    gauges.SHM: _Kind("shm-exhausted", "/dev/shm is full"),
    gauges.DISK: _Kind("disk-full", "{which} is full"),
    gauges.INODES: _Kind("inodes-exhausted", "{which} runs out of inodes"),
}


class Forecaster:
    def __init__(self) -> None:
        self._histories: dict[str, History] = defaultdict(History)
        self._saves: dict[str, SaveHistory] = defaultdict(SaveHistory)
        self._warned: set[tuple[str, str]] = set()

    @property
    def undecided(self) -> bool:
        """Whether another look at the disks may bring a warning."""
        return any(history.undecided for history in self._saves.values())

    def restart(self) -> None:
        """A new attempt begins with new processes, but on the same disks."""
        self._histories.clear()

    def from_disks(self, saves: Iterable[tuple[str, Save]], spaces: Mapping[str, Space], now: float) -> list[Finding]:
        """`saves` are the new ones, each with its mount point."""
        for mount, save in saves:
            self._saves[mount].add(save)
        warnings = []
        for mount, history in self._saves.items():
            wanted = mount in spaces and ("disk-full", mount) not in self._warned
            if wanted and (outlook := history.observe(spaces[mount].free, now)):
                self._warned.add(("disk-full", mount))
                warnings.append(checkpoint_warning(mount, history.last_path, outlook))
        return warnings

    def from_sample(self, sample: Sample) -> list[Finding]:
        for name, reading in sample.gauges.items():
            self._histories[name].add(sample.time, reading.used)
        return list(self._leaks(sample))

    def _leaks(self, sample: Sample) -> Iterator[Finding]:
        for name, reading in sample.gauges.items():
            resource, which = split_name(name)
            if (kind := _KINDS.get(resource)) is None or (kind.cause, which) in self._warned:
                continue
            if resource == gauges.DISK and which in self._saves and self._saves[which].growing:
                continue  # It is judged by its checkpoints, which may yet be rotated.
            growth = self._histories[name].leak(reading.limit, kind.proofs)
            if growth and (resource != gauges.MACHINE_MEMORY or self._is_the_jobs(growth)):
                self._warned.add((kind.cause, which))
                yield leak_warning(resource, str(sample.holders.get(name, which)), reading, growth)

    def _is_the_jobs(self, growth: Growth) -> bool:
        job = self._histories.get(gauges.JOB_MEMORY)
        return job is not None and job.rise_since(growth.since.time) >= _JOBS_PART * growth.per_second * growth.seconds


def checkpoint_warning(mount: str, path: str, outlook: Outlook) -> Finding:
    time_left = format_time((outlook.fits + 1) * outlook.seconds)
    if outlook.fits:
        summary = f"At this rate {mount} is full after {count(outlook.fits, 'more checkpoint')}, in about {time_left}."
    else:
        summary = f"At this rate {mount} has no room for the next checkpoint, in about {time_left}."
    sure = outlook.kept >= _SURE_AFTER_CHECKPOINTS
    details = [f"the last {outlook.kept} took {format_size(outlook.step)} each; {format_size(outlook.free)} is free"]
    if not sure and outlook.fits:
        details.append("No space has been freed so far. If the job is about to delete old checkpoints, all is well.")
    folder = os.path.dirname(path)
    return causes.finding(
        "disk-full",
        summary,
        confidence="likely" if sure else "possible",
        severity="warning",
        details=details,
        fixes=[
            Fix(f"Move or delete older checkpoints in {folder}; the job need not stop."),
            Fix("Next time keep fewer, or give `torchward run` a --spill-dir on another disk."),
        ],
        catalogue_fixes=False,
    )


def leak_warning(resource: str, which: str, reading: Reading, growth: Growth) -> Finding:
    kind = _KINDS[resource]
    before, used, limit = (format_amount(resource, amount) for amount in (growth.since.low, *reading))
    mount = which if resource in (gauges.DISK, gauges.INODES) else None
    return causes.finding(
        kind.cause,
        f"At this rate {kind.event.format(which=which)} in about {format_time(growth.seconds_left)}.",
        confidence="likely" if growth.seconds >= _SURE_AFTER_SECONDS else "possible",
        severity="warning",
        situation=causes.Situation(current_platforms(), mount=mount),
        details=[f"use has grown steadily for {format_time(growth.seconds)}, from {before} to {used} of {limit}"],
    )
