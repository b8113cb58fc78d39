"""Finding out which ranks take part in a folder save, and exchanging values between them.

This uses the process group's key-value store, not a collective. Many scripts save from rank 0 alone, and a collective
would then hang, or be matched with the other ranks' next one.
"""

import io
import os
import pickle
import time
from collections.abc import Callable
from typing import Any, TypeVar

from torch import distributed

from torchward.findings.debug import debug
from torchward.guard import internals

JOIN_SECONDS = 10.0
"""How long rank 0, once it has written its files, waits for the others to begin the save."""

_FIRST_RANK_SECONDS = 300.0  # How long the others wait for rank 0, which may be logging or sampling on its own.
_SHORTEST_TIMEOUT_SECONDS = 1800.0
_CLOSED = 1 << 24  # Added to the count of ranks that have joined.

T = TypeVar("T")

_next_attempt: dict[str, int] = {}
_expects_everyone = True


def world_size() -> int:
    return int(distributed.get_world_size()) if distributed.is_available() and distributed.is_initialized() else 1


class SavingRanks:
    """The ranks that are saving the folder `path` at the same time as this one.

    Pass `synchronized` if the save has a collective of its own, after which every participant is known to have joined.
    """

    def __init__(self, path: str, *, synchronized: bool = False) -> None:
        self._synchronized = synchronized
        # Private, and unchanged from torch 1.6 to 2.14. If it goes, the guard says that folders are unprotected.
        self._store: Any = internals.default_store(distributed)
        self._rank, self._size, self._round = distributed.get_rank(), 0, 0
        self._was_late = False
        while True:
            _next_attempt[path] = attempt = _next_attempt.get(path, 0) + 1
            self._key = f"torchward/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{path!a}/{attempt}"
            if self._add("joined", 1) < _CLOSED:
                break
            self._was_late = True
        if self._rank == 0:
            self._add("first", 1)

    def all_gather(self, value: T, /) -> list[T]:
        """Return every participant's value, in the order of their ranks."""
        self._size = self._size or self._count_participants()
        name = self._post(value)
        self._wait_until(lambda: self._add(f"{name}/posted", 0) >= self._size)
        posts = io.BytesIO(self._store.get(f"{self._key}/{name}"))
        values = dict(pickle.load(posts) for _ in range(self._size))
        if self._add(f"{name}/read", 1) == self._size:
            self._store.delete_key(f"{self._key}/{name}")
        if self._rank == 0:  # The store may live in this process, which may be about to exit.
            self._wait_until(lambda: self._add(f"{name}/read", 0) >= self._size)
        return [values[rank] for rank in sorted(values)]

    def leave(self, value: object) -> None:
        """Give the others this rank's value without waiting for them, since they may be blocked in a barrier."""
        if not self._round:
            self._add("first", -1 if self._rank == 0 else 0)
            self._add(f"{self._post(value)}/read", 1)

    def _post(self, value: object) -> str:
        self._round += 1
        self._store.append(f"{self._key}/{self._round}", pickle.dumps((self._rank, value)))
        self._add(f"{self._round}/posted", 1)
        return str(self._round)

    def _count_participants(self) -> int:
        """Wait for the ranks that have not joined yet, unless some stayed away from the last save."""
        global _expects_everyone
        is_brief = self._rank == 0 or self._was_late or not _expects_everyone
        patience = JOIN_SECONDS if is_brief else _FIRST_RANK_SECONDS
        deadline = time.monotonic() + (patience if _expects_everyone or self._rank else 0)

        def is_settled() -> bool:
            is_over = time.monotonic() >= deadline and (self._rank == 0 or not self._add("first", 0))
            return self._add("joined", 0) >= world_size() or is_over

        if not self._synchronized:
            self._wait_until(is_settled)
        size = self._add("joined", 0)
        if size < _CLOSED and (size := self._add("joined", _CLOSED) - _CLOSED) < _CLOSED:
            self._add("size", size)
        self._wait_until(lambda: self._add("size", 0) > 0)
        size = self._add("size", 0)
        _expects_everyone = _expects_everyone if self._synchronized else size == world_size()
        debug("%d of %d ranks take part in this save", size, world_size())
        return size

    def _add(self, name: str, amount: int) -> int:
        return int(self._store.add(f"{self._key}/{name}", amount))

    def _wait_until(self, is_done: Callable[[], bool]) -> None:
        """Poll, because a blocking read would hold up signal handlers and the store's other users."""
        started, limit = time.monotonic(), max(self._store.timeout.total_seconds(), _SHORTEST_TIMEOUT_SECONDS)
        while not is_done():
            if (waited := time.monotonic() - started) > limit:
                raise TimeoutError("another rank did not finish its part of the checkpoint")
            time.sleep(min(0.001 + waited / 20, 0.25))
