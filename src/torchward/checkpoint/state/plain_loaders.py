"""Noticing a plain `DataLoader` in the middle of its epoch. It cannot be in `state`, so it will not resume exactly."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from torchward.checkpoint import internals

_in_use: "weakref.WeakSet[Any]" = weakref.WeakSet()


@functools.cache
def watch() -> None:
    internals.wrap(internals.NEXT_PLAIN_BATCH, _next_batch)


def forget() -> None:
    """Iterators that are not read after this call do not count."""
    _in_use.clear()


def any_in_mid_epoch() -> bool:
    return bool(_in_use)


def _next_batch(take: Callable[[Any], Any], iterator: Any) -> Any:
    _in_use.discard(iterator)
    batch = take(iterator)
    _in_use.add(iterator)
    return batch
