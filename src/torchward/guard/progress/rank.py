"""What a rank tells `run` about its collectives. It enters none itself, and waits for no other rank."""

import os
import sys
from collections import deque
from contextlib import suppress
from time import monotonic, time
from typing import Any

from torchward.findings.debug import debug
from torchward.guard.internals import collective_timeout, default_store
from torchward.guard.progress import internals
from torchward.guard.progress.main_thread import MainThread
from torchward.record import channel, events
from torchward.resume import steps

# Ticks between samples. They are dense for a while at the start, and whenever the job has become slower.
_DENSE, _SPARSE = 2, 48
_DENSE_SECONDS, _DENSE_STEPS, _SECONDS_BETWEEN_DENSE, _SLOWER = 10.0, 200, 120.0, 0.8
_QUIET_SECONDS = 30.0  # Reading the flight recorder takes milliseconds, so it is done only when collectives stop.
_ENTRIES_PER_GROUP = 200
_ENTRY_KEYS = ("process_group", "collective_seq_id", "profiling_name", "input_sizes", "is_p2p", "retired", "state")


class Rank:
    """One process's membership of a default process group. `patience` is the job's `--hang-timeout`."""

    def __init__(self, group: Any, main_thread: MainThread, patience: float | None) -> None:
        self._rank, self._world_size, self._job = group.rank(), group.size(), _agree_on_a_name()
        self._main_thread = main_thread
        self._quiet_seconds = min([_QUIET_SECONDS, *(each / 3 for each in (patience, collective_timeout()) if each)])
        self._groups: dict[str, list[int]] | None = None
        self._uncounted: set[str] = set()
        self._samples: list[events.RankSample] = []
        self._counts: dict[str, int] = {}
        self._counted_at = self._reported_at = monotonic()
        self._read_at: float | None = None
        self._scheduling = main_thread.scheduling()
        self._dense_until, self._dense_until_step, self._slowed_at = 0.0, 0, float("-inf")
        self._rates: deque[float] = deque(maxlen=9)
        self._done, self._has_stepped = 0, False
        self._send_groups()

    def next_tick(self) -> tuple[int, float]:
        """Return the next tick and its Unix time. Their times are uneven, so as not to fall in with the steps."""
        stride = _DENSE if monotonic() < self._dense_until and steps.count < self._dense_until_step else _SPARSE
        tick = (int(time() / events.TICK_SECONDS) // stride + 1) * stride
        return tick, (tick + tick * 2654435761 % 997 / 997) * events.TICK_SECONDS

    def sample(self, tick: int, due: float) -> None:
        place, doing, innermost = self._main_thread.activity()
        counts = self._count()
        late = round(time() - due, 5)
        self._samples.append(events.RankSample(tick, late, steps.count, place, doing, counts, innermost))
        if steps.count and not self._has_stepped:
            self._has_stepped = True
            self._sample_densely()

    def report(self) -> None:
        self._send_groups()
        self._send_samples()
        now = monotonic()
        if now - (self._read_at or self._counted_at) >= self._quiet_seconds:
            self._read_at = now
            self._send_collectives()

    def leave(self, *, failed: bool, in_full: bool) -> None:
        """Say how the rank ends. Not `in_full` if the guard's thread is stuck, as it may be in the flight recorder."""
        channel.send(events.Left(time(), failed, next(iter(self._count().values()), None)))
        if in_full:
            self._send_samples()
            self._send_collectives()

    def _sample_densely(self) -> None:
        self._dense_until, self._dense_until_step = monotonic() + _DENSE_SECONDS, steps.count + _DENSE_STEPS

    def _count(self) -> dict[str, int]:
        counts = {}
        for group, name in internals.process_groups():
            try:
                if name not in self._uncounted:
                    counts[name] = internals.collectives_entered(group)
            except (RuntimeError, AttributeError):
                self._uncounted.add(name)
        if counts != self._counts:
            self._counts, self._counted_at, self._read_at = counts, monotonic(), None
        return self._counts

    def _send_groups(self) -> None:
        groups = {name: internals.ranks_in(group) for group, name in internals.process_groups()}
        groups = {name: ranks for name, ranks in groups.items() if 0 < len(ranks) < self._world_size}
        if groups != self._groups:
            self._groups = groups
            channel.send(events.Joined(self._rank, self._world_size, self._job, groups))

    def _send_samples(self) -> None:
        now, scheduling = monotonic(), self._main_thread.scheduling()
        seconds = max(now - self._reported_at, events.TICK_SECONDS)
        running, delayed = ((new - old) / seconds for new, old in zip(scheduling, self._scheduling, strict=True))
        samples, self._samples, self._reported_at, self._scheduling = self._samples, [], now, scheduling
        channel.send(events.RankSamples(samples, running, delayed))
        self._note_rate(now, seconds)

    def _note_rate(self, now: float, seconds: float) -> None:
        done = steps.count or sum(self._counts.values())
        rate, self._done = (done - self._done) / seconds, done
        if rate > 0:
            has_slowed = not self._rates or rate < _SLOWER * sorted(self._rates)[len(self._rates) // 2]
            if has_slowed and now - self._slowed_at > _SECONDS_BETWEEN_DENSE:
                self._slowed_at = now if self._rates else self._slowed_at
                self._sample_densely()
            self._rates.append(rate)

    def _send_collectives(self) -> None:
        try:
            by_group: dict[object, list[dict[str, Any]]] = {}
            for entry in internals.flight_recorder_entries():
                by_group.setdefault(entry.get("pg_id"), []).append(entry)
        except (RuntimeError, ValueError) as error:  # After a CUDA error, for example.
            debug("the flight recorder cannot be read: %r", error)
            return
        latest = [entry for entries in by_group.values() for entry in _worth_sending(entries)]
        channel.send(events.Collectives([{key: entry.get(key) for key in _ENTRY_KEYS} for entry in latest]))


def _worth_sending(entries: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return the entries around the first that is unfinished. On a GPU, the host may be far ahead of that one."""
    stuck = next((index for index, entry in enumerate(entries) if not entry.get("retired")), len(entries))
    start = max(0, stuck - _ENTRIES_PER_GROUP // 2)
    return entries[start : min(start + _ENTRIES_PER_GROUP, len(entries) - 1)] + entries[-1:]


def _agree_on_a_name() -> str | None:
    """The first rank to get here sets the name in the job's store, and the others read it, in one call."""
    with suppress(Exception):  # A store may be the user's own class.
        store = default_store(sys.modules["torch.distributed"])
        return str(store.compare_set("torchward/job", "", os.urandom(8).hex()).decode())
    return None
