"""Replacing DataLoader workers that die. `recovery` decides how, `pool` restarts them, `streams` replays a stream."""

import functools
import time
from collections.abc import Callable
from typing import Any

from torchward.guard.loaders.workers import internals
from torchward.guard.loaders.workers.pool import Pool
from torchward.guard.safety import contained

_PROTECTS = "dead DataLoader workers"
_CHECK_SECONDS = 0.5


def install(dataloader: Any) -> None:
    internals.require_known_worker_loop()
    starting: set[int] = set()
    kind = internals.iterator_class(dataloader)

    def start(original: Callable[..., None], iterator: Any, loader: Any) -> None:
        pool = None
        with contained(_PROTECTS):
            pool = Pool.attach(iterator, loader) if type(iterator) is kind else None
        if pool is None:
            original(iterator, loader)
            return
        starting.add(id(iterator))
        try:
            with internals.only_first_workers(loader, pool.history.workers):
                original(iterator, loader)
        finally:
            starting.discard(id(iterator))

    def set_pids(original: Callable[[int, Any], None], key: int, pids: Any) -> None:
        original(key, () if key in starting else pids)  # Or torch's SIGCHLD handler raises wherever the job is.

    internals.wrap_set_worker_pids(lambda original: functools.partial(set_pids, original))
    internals.wrap_methods(kind, start=start, begin_epoch=_begin_epoch, receive=_receive, poll=_poll)


def _begin_epoch(original: Callable[..., None], iterator: Any, *args: Any, **options: Any) -> None:
    if pool := Pool.of(iterator):
        pool.begin_epoch(iterator)
    original(iterator, *args, **options)


def _receive(original: Callable[[Any], Any], iterator: Any) -> Any:
    if (pool := Pool.of(iterator)) is None:
        return original(iterator)
    while True:
        try:
            return pool.receive(iterator, original)
        except (RuntimeError, OSError, EOFError) as error:
            if not pool.dead_workers():
                raise
            from torchward.guard.loaders.workers.recovery import recover

            failure = recover(pool, iterator, error)
        if failure is not None:  # Outside the handler, so that a log shows one error and not a chain of them.
            try:
                raise failure
            finally:
                del failure  # Or a cycle keeps the iterator alive, and workers that are forked later collect it.


def _poll(original: Callable[..., tuple[bool, Any]], iterator: Any, timeout: float = 5.0) -> tuple[bool, Any]:
    """Wait in short spells, because torch looks for dead workers only when a wait times out."""
    deadline = time.monotonic() + timeout
    while (pool := Pool.of(iterator)) and deadline - time.monotonic() > _CHECK_SECONDS:
        if (result := original(iterator, _CHECK_SECONDS))[0]:
            return result
        if pool.dead_workers():  # torch overlooks a persistent worker that has finished its stream.
            raise RuntimeError("DataLoader worker exited unexpectedly")
    return original(iterator, max(deadline - time.monotonic(), 0))
