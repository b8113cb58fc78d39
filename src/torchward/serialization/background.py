"""`torchward.save_async`: wait for a snapshot, and leave the writing to a thread."""

import os
import pickle
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent import futures
from concurrent.futures import Future
from typing import Any

from torchward.host.cgroups import cgroup_memory, find_cgroup
from torchward.host.memory import machine_memory
from torchward.serialization import pending
from torchward.serialization.archive import DEFAULT_PROTOCOL, Archive, Raw, pack, saved_by_torch
from torchward.serialization.gc_pause import collector_paused
from torchward.serialization.saving import Options, absolute, name_inside, reported, store
from torchward.serialization.snapshot import Buffer, Snapshot
from torchward.storage.failure import save_error

_MOST_BUFFERS = 2
_SECOND_BUFFER_SHARE = 16  # It may take this fraction of the free memory: eight ranks may be deciding the same.
_DEFAULTS = Options()


class _Buffers:
    def __init__(self) -> None:
        self.lock = threading.RLock()  # Re-entrant, since a signal handler may save.
        self.idle: list[Buffer] = []


_buffers = _Buffers()


def _start_afresh() -> None:
    global _buffers
    _buffers = _Buffers()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_start_afresh)


def save_async(
    obj: object,
    f: str | os.PathLike[str],
    pickle_module: Any = pickle,
    pickle_protocol: int = DEFAULT_PROTOCOL,
    _use_new_zipfile_serialization: bool = True,
    _disable_byteorder_record: bool = False,
) -> Future[None]:
    """`save` to a path or URL in the background. Returns as soon as `obj` may be changed again.

    The future's `result()` waits until the file is durable, and raises what `save` would. Saves land in the order of
    their calls, and the process waits for them before it exits. A failure that nobody collects is raised by the next
    `save` or `save_async`, once that has done its own part, or else makes the exit code 1.
    """
    if not isinstance(f, str | os.PathLike):
        raise TypeError(f"save_async takes a path or a URL, not {type(f).__name__}")
    options = Options(pickle_module, pickle_protocol, _use_new_zipfile_serialization, _disable_byteorder_record)
    return save_then(obj, os.fsdecode(f), lambda: None, options)


def save_then(obj: object, path: str, then: Callable[[], object], options: Options = _DEFAULTS) -> Future[None]:
    """`save_async`, and once the file is durable, `then()` on the writer thread. Its error is the future's."""
    target = absolute(path)

    def write(snapshot: Snapshot) -> None:
        with reported(target) as report:
            report.size = store(target, snapshot, asked_for=path)
        then()

    if options.packable:
        return in_background(path, [pack(obj, name_inside(path), options.pickle_protocol)], write)
    return in_background(path, [saved_by_torch(obj, **vars(options))], write)


def in_background(path: str, parts: Sequence[Archive | Raw], job: Callable[[Snapshot], object]) -> Future[None]:
    """Take a snapshot of `parts`, and queue `job`, which saves it to `path` and keeps nothing of it."""
    buffers, size = _buffers, sum(part.size for part in parts)
    with buffers.lock:
        try:
            buffer = _take_buffer(buffers.idle, size)
        except OSError as error:
            raise save_error(error, path, needed=size) from None
        with collector_paused():
            snapshot = Snapshot(parts, buffer)

        def run() -> None:
            try:
                job(snapshot)
            finally:
                buffers.idle.append(buffer)

        future = pending.submit(absolute(path), run)
    pending.raise_uncollected(but=future)
    return future


def _take_buffer(idle: list[Buffer], size: int) -> Buffer:
    """The smallest that will do. Rather than let memory grow, wait for a save to give its own back."""
    while True:
        saves = pending.under_way()
        if fitting := [buffer for buffer in idle if len(buffer.memory) >= size]:
            idle.remove(buffer := min(fitting, key=lambda buffer: len(buffer.memory)))
            return buffer
        if not saves or (len(saves) < _MOST_BUFFERS and size * _SECOND_BUFFER_SHARE <= _free_memory()):
            idle.clear()
            return Buffer(size)
        futures.wait(saves[:1])


def _free_memory() -> int:
    machine = machine_memory()
    free = machine.total if machine.available is None else machine.available
    if (cgroup := find_cgroup("memory")) and (memory := cgroup_memory(cgroup)) and memory.limit is not None:
        return min(free, memory.limit - memory.working_set)
    return free
