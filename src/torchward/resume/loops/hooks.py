"""The objects that rewritten loops call. Until torch is imported, and in other threads, they change nothing."""

import itertools
import sys
from _thread import get_ident
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

from torchward.resume.loops.rewrite import LoopSource
from torchward.resume.loops.sources import SourceFile

enter: Callable[["LoopSite", Iterable[Any], FrameType], Iterable[Any]] | None = None
"""Set by the `LoopDriver`, with the thread that it follows."""
thread = 0
is_compiling: Callable[[], bool] = bool
"""Replaced by a function that `torch.compile` takes to be true, so that it traces the loop as it was written."""


class LoopSite:
    """One loop in the source, with what its earlier runs have shown.

    Attributes:
        trains: Whether a step has ever been taken inside it.
        root: The key of its function's or module's variables in a snapshot, once it trains.
        work: Its iterations since the last check of its speed, with each entry counted as several.
        seconds: The time that those took.
    """

    def __init__(self, file: SourceFile, source: LoopSource, namespace: dict[str, Any]) -> None:
        self.source = source
        self.key = f"{file.name}: {source.key}"
        self.where = f"{file.name}:{source.line}"
        self.is_while = source.variable is None
        self.trains = False
        self.root: tuple[Any, ...] | None = None
        self.work = 0
        self.seconds = 0.0
        self.wasted_baselines = 0
        self._namespace = namespace
        namespace[source.hook] = self

    def __call__(self, items: Any) -> Any:
        if self.is_while:
            items = itertools.repeat(())
        if is_compiling() or enter is None or get_ident() != thread:
            return items
        return enter(self, items, sys._getframe(1))

    def __reduce__(self) -> tuple[Any, ...]:
        """cloudpickle sends a function with its globals, to a process that may not have torchward."""
        return (getattr, ({None: itertools.repeat(())}, "get")) if self.is_while else (next, (iter([iter]),))

    def switch_off(self) -> None:
        """Put a function written in C in this object's place, so that a hot loop runs at full speed."""
        self._namespace[self.source.hook] = {None: itertools.repeat(())}.get if self.is_while else iter
