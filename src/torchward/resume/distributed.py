"""How the ranks of a job agree on when to take a snapshot, on the proof and on the verdict.

They use the key-value store of the job's process group, which gloo and NCCL jobs both have. A collective would add to
every step, and would hang beside the job's own if a rank did not join it. Here a step costs no communication, and every
wait has a time limit with the same outcome on all ranks.

A rank that wants a snapshot says so. A thread on each rank answers with the first point between two steps that its
rank has not passed, whatever the main thread is doing. All train on to the latest of those points and meet there.
"""

import itertools
import json
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist

from torchward.checkpoint.internals import default_store
from torchward.findings.debug import debug

LONG_WAIT_SECONDS = 1800.0  # Rank 0 may be evaluating alone.
SHORT_WAIT_SECONDS = 10.0

_POLL_SECONDS = 0.1
_POLLS_PER_SECOND_OF_ALL_RANKS = 2000
_ANSWER_SECONDS = 10.0
_MAX_MISSED_MEETINGS = 4

_generations = itertools.count()


class RanksDoNotMeet(Exception):
    """The ranks have failed several times in a row to come to the same step."""


class RankAgreement:
    """One rank's side of the agreement.

    Args:
        received: Returns the stop signal that this rank holds.
        on_signal: Called, perhaps in another thread, with a signal that another rank has received.
        on_end: Called in another thread with the value that another rank has passed to `end`.
    """

    def __init__(
        self, received: Callable[[], int | None], on_signal: Callable[[int], None], on_end: Callable[[Any], None]
    ) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._received, self._on_signal, self._on_end = received, on_signal, on_end
        self._job = id(dist.group.WORLD)
        # torchrun keeps its store when it restarts the ranks, and when they make a new process group.
        self._prefix = f"torchward/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_generations)}/"
        self._lock = threading.Lock()
        self._round = 0
        self._passed = (0, 0)  # A point is a number of steps, and a count of the calls of `meet` since that step.
        self._target: tuple[int, ...] | None = None
        self._signal: int | None = None
        self._missed, self._retry_at = 0, 0.0
        self._has_ended = False
        self._last_names: dict[str, str] = {}
        self._paused = threading.Event()
        self._thread: threading.Thread | None = None

    @property
    def is_current(self) -> bool:
        """Whether the job still has the process group that it had."""
        return id(dist.group.WORLD) == self._job

    def start(self) -> None:
        """Answer the other ranks from now on."""
        if self._thread is None:
            self._paused.clear()
            self._thread = threading.Thread(target=self._watch, name="torchward-ranks", daemon=True)
            self._thread.start()

    def pause(self) -> None:
        """Stop answering, and let no rank wait for this one. The store may go away once the job has left its loop."""
        thread, self._thread = self._thread, None
        if thread is not None:
            self._paused.set()
            if thread is not threading.current_thread():
                thread.join()
                self.cancel("target", self._round)
                self.cancel("arrival", self._round)
                self._round, self._target, self._signal = self._round + 1, None, None

    def meet(
        self, steps: int, is_due: bool, step_seconds: float, prepare: Callable[[], bool]
    ) -> tuple[int | None, bool]:
        """Call this between steps. Return the signal that all ranks know of, and whether all are here for a snapshot.

        `prepare` runs when they are about to meet, and returns whether this rank can take a snapshot here.
        """
        self.start()
        self._signal = self._signal and self._received()
        if self._signal:
            return self._signal, False
        point = (steps, self._passed[1] + 1 if steps == self._passed[0] else 0)
        is_due = is_due and self.rank == 0 and time.monotonic() >= self._retry_at
        with self._lock:
            if self._target is None and (is_due or self._received()):
                self._choose_target()
            self._passed = point
            if self._missed >= _MAX_MISSED_MEETINGS:
                raise RanksDoNotMeet
            if self._target is None or point < self._target:
                return None, False
            seconds = SHORT_WAIT_SECONDS + 3 * step_seconds
            arrivals = self._answer("arrival", [self._received(), point, prepare()], seconds)
            self._round, self._target = self._round + 1, None
            if arrivals is None or any(tuple(each[1]) != point for each in arrivals):
                self._miss()
                return None, False
            if not all(each[2] for each in arrivals):
                self._target = (steps, point[1] + 1)
                return None, False
            self._missed, self._signal = 0, self._received() if arrivals[0][0] else None
            return self._signal, True

    def exchange(self, topic: str, number: int, value: Any, seconds: float) -> list[Any] | None:
        """Return the JSON values of all ranks. If any rank runs out of time or cancels, all get None."""
        name = f"{self._prefix}{topic}/{number}"
        with self._store() as store:
            store.append(name, json.dumps([self.rank, value]) + "\n")
            if store.add(f"{name}/count", 1) == self.size:
                store.compare_set(f"{name}/outcome", "", "complete")
            _wait(lambda: store.check([f"{name}/outcome"]), seconds)
            if store.compare_set(f"{name}/outcome", "", "cancelled") != b"complete":
                return None
            values = dict(map(json.loads, store.get(name).splitlines()))
            store.add(f"{name}/read", 1)
            if self.rank == 0:  # It may host the store, and may be about to exit.
                _wait(lambda: store.add(f"{name}/read", 0) == self.size, SHORT_WAIT_SECONDS)
                for suffix in ("", "/count", "/outcome", "/read") if topic in self._last_names else ():
                    store.delete_key(self._last_names[topic] + suffix)
                self._last_names[topic] = name
            return [values[rank] for rank in range(self.size)]
        return None

    def cancel(self, topic: str, number: int) -> None:
        """Have an `exchange` that this rank will not join return at once."""
        with self._store() as store:
            store.compare_set(f"{self._prefix}{topic}/{number}/outcome", "", "cancelled")
            store.add(f"{self._prefix}{topic}/{number}/count", 0)

    def end(self, value: Any) -> None:
        """Tell the other ranks that this one has refused to resume, or takes no more snapshots."""
        self._paused.set()
        if not self._has_ended:  # Otherwise the rank that hosts the store may be gone, and torch logs that at length.
            with self._store() as store:
                store.compare_set(f"{self._prefix}end", "", json.dumps(value))

    def _choose_target(self) -> None:
        answers = self._answer("target", [self._received(), (self._passed[0], self._passed[1] + 1)], _ANSWER_SECONDS)
        if answers is None:
            self._round += 1
            self._miss()
        else:
            self._target = max(tuple(each[1]) for each in answers)

    def _answer(self, topic: str, value: list[Any], seconds: float) -> list[Any] | None:
        """Exchange lists that begin with a signal, and put the first signal of any rank in its place."""
        began = time.monotonic()
        answers = self.exchange(topic, self._round, value, seconds)
        self._missed -= answers is None and time.monotonic() - began < _POLL_SECONDS  # A rank has left its loop.
        if answers and (number := next((each[0] for each in answers if each[0]), None)):
            answers[0][0] = number
            self._on_signal(number)
        return answers

    def _miss(self) -> None:
        debug("the ranks did not meet for a snapshot after step %d", self._passed[0])
        self._missed += 1
        self._retry_at = time.monotonic() + SHORT_WAIT_SECONDS * (2**self._missed - 1)

    def _watch(self) -> None:
        while not self._paused.wait(max(_POLL_SECONDS, self.size / _POLLS_PER_SECOND_OF_ALL_RANKS)):
            if not self._signal and not self._poll():
                return

    def _poll(self) -> bool:
        with self._store() as store:
            if store.check([f"{self._prefix}end"]):
                self._has_ended = True
                if not self._paused.is_set():
                    self._on_end(json.loads(store.get(f"{self._prefix}end")))
                return False
            number = self._round
            if self._target is None and (self._received() or store.check([f"{self._prefix}target/{number}/count"])):
                with self._lock:
                    if self._target is None and not self._signal and number == self._round:
                        self._choose_target()
            return True
        return False

    @contextmanager
    def _store(self) -> Iterator[Any]:
        """The store fails when the process that hosts it has ended. The job's own collectives then fail too."""
        try:
            yield default_store() if self.is_current else None
        except (RuntimeError, AttributeError) as error:
            debug("the ranks cannot reach each other: %r", error)


def _wait(is_done: Callable[[], bool], seconds: float) -> None:
    """A store's own `wait` would block its other threads and Python's signal handlers, and logs each timeout."""
    began = time.monotonic()
    while not is_done() and (waited := time.monotonic() - began) < seconds:
        time.sleep(min(0.001 + waited / 10, _POLL_SECONDS))
