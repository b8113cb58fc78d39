"""`torchward.save_async`: take a snapshot in memory, and write it on a background thread."""

import functools
import os
import pickle
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent import futures
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import torch

from torchward.findings.units import format_size
from torchward.serialization import pending
from torchward.serialization.archive import DEFAULT_PROTOCOL, Archive, RawBytes, pack, saved_by_torch
from torchward.serialization.gc_pause import collector_paused
from torchward.serialization.saving import SaveOptions, absolute, name_inside, reported, store
from torchward.serialization.snapshot import Snapshot, StagingBuffer
from torchward.storage.failure import save_error
from torchward.storage.places import free_memory

_MAX_BUFFERS = 2
# The share of the free memory that a new buffer may take. Buffers are kept, so the job needs the rest from then on.
_FIRST_BUFFER_SHARE = 1 / 2
_SECOND_BUFFER_SHARE = 1 / 16
_BYTES_PER_RECORD, _BYTES_OF_OTHER_VALUES = 512, 1 << 20  # What a file is expected to hold besides its storages.
_LOCAL_RANK_COUNTS = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE")
_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
_DEFAULT_OPTIONS = SaveOptions()


class _BufferPool:
    def __init__(self) -> None:
        self.lock = threading.RLock()  # Re-entrant, because a signal handler may save during a save.
        self.idle: list[StagingBuffer] = []
        self.largest = 0  # The size of the largest buffer, idle or in use.


_pool = _BufferPool()


def _reset_after_fork() -> None:
    global _pool
    _pool = _BufferPool()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_reset_after_fork)


def save_async(
    obj: object,
    f: str | os.PathLike[str],
    pickle_module: Any = pickle,
    pickle_protocol: int = DEFAULT_PROTOCOL,
    _use_new_zipfile_serialization: bool = True,
    _disable_byteorder_record: bool = False,
) -> Future[None]:
    """Save `obj` like `torchward.save`, but write the file in the background.

    The call returns once `obj` has been copied to host memory, so training may change it straight away. Saves finish
    in the order of their calls, and the process waits for them before it exits. If there is too little free memory
    for the copy, the file is written before the call returns.

    Args:
        obj: The object to save.
        f: A path or an fsspec URL.
        pickle_module: As in `torch.save`.
        pickle_protocol: As in `torch.save`.
        _use_new_zipfile_serialization: As in `torch.save`.
        _disable_byteorder_record: As in `torch.save`.

    Returns:
        A future. Its `result()` waits until the file is durable, and raises what `torchward.save` would.

    Raises:
        SaveError: An earlier background save failed and nobody called its `result()` or `exception()`. This save has
            still been started. If no later save raises such a failure, it makes the process exit with code 1.
        TypeError: `f` is not a path or a URL.

    Example:
        >>> future = torchward.save_async(model.state_dict(), "model.pt")
        >>> train_one_epoch()
        >>> future.result()
    """
    if not isinstance(f, str | os.PathLike):
        raise TypeError(f"save_async takes a path or a URL, not {type(f).__name__}")
    options = SaveOptions(pickle_module, pickle_protocol, _use_new_zipfile_serialization, _disable_byteorder_record)
    return save_then(obj, os.fsdecode(f), lambda: None, options)


def prepare_async(obj: object) -> None:
    """Get the memory for a later `save_async` ready in the background, so that the first save is as quick as the rest.

    Call it once the optimizer has made its state, which is after the first step. It returns at once.

    Args:
        obj: What will be saved. A model or an optimizer in it stands for its `state_dict`.

    Example:
        >>> torchward.prepare_async({"model": model, "optim": optim})
    """
    sizes = {(each.device, each.data_ptr()): each.nbytes() for each in _storages_in(obj)}
    size = sum(sizes.values()) + _BYTES_PER_RECORD * len(sizes) + _BYTES_OF_OTHER_VALUES
    with _pool.lock, suppress(OSError):  # The save will report it.
        if not _pool.largest and _has_room_for(size):
            _pool.idle.append(buffer := _take_buffer(_pool, size))
            buffer.touch_in_background()


def _storages_in(obj: object) -> Iterator[torch.UntypedStorage]:
    """Yield the storages of ordinary tensors. No `state_dict` is called, because that may run any code."""
    waiting: list[Any] = [obj]
    seen = set()
    while waiting:
        if id(value := waiting.pop()) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, torch.nn.Module):
            waiting += [*value.parameters(), *value.buffers()]
        elif isinstance(value, torch.optim.Optimizer):
            waiting.append(value.state)
        elif isinstance(value, dict | list | tuple):
            waiting += value.values() if isinstance(value, dict) else value
        elif type(value) in _PLAIN_TENSORS and value.layout is torch.strided and (value.is_cpu or value.is_cuda):
            yield value.untyped_storage()


def save_then(
    obj: object, path: str, then: Callable[[], object], options: SaveOptions = _DEFAULT_OPTIONS
) -> Future[None]:
    """Like `save_async`, and call `then()` on the writing thread once the file is durable. Its error fails the save."""
    target = absolute(path)

    def write(contents: Snapshot | Archive | RawBytes) -> None:
        with reported(target) as report:
            report.size = store(target, contents, asked_for=path)
        then()

    if options.packable:
        contents = pack(obj, name_inside(path), options.pickle_protocol)
    else:
        contents = saved_by_torch(obj, **vars(options))
    if snapshot_fits(contents.size):
        return in_background(path, [contents], write)
    future = pending.run_now(target, functools.partial(write, contents))
    pending.raise_uncollected(but=future)
    return future


def snapshot_fits(size: int) -> bool:
    """Return whether there is memory for a snapshot of `size` bytes. If not, save in the foreground.

    Allocating the buffer would succeed either way, and the kernel would kill the job while it was being filled.
    """
    if not (fits := size <= _pool.largest or _has_room_for(size)):
        _explain_foreground_saves(format_size(size))
    return fits


def _has_room_for(size: int) -> bool:
    free = free_memory() // ranks_on_this_machine(os.environ) + _pool.largest  # A new buffer replaces the old one.
    return size <= free * _FIRST_BUFFER_SHARE


def ranks_on_this_machine(environ: Mapping[str, str]) -> int:
    """Return how many processes may be claiming the same free memory at this moment."""
    counts = (environ.get(name, "") for name in _LOCAL_RANK_COUNTS)
    return next((max(1, int(count)) for count in counts if count.isdecimal()), 1)


@functools.cache
def _explain_foreground_saves(size: str) -> None:
    pending.print_to_stderr(f"saving in the foreground, because a copy of {size} would leave too little free memory")


def in_background(path: str, parts: Sequence[Archive | RawBytes], job: Callable[[Snapshot], object]) -> Future[None]:
    """Take a snapshot of `parts`, and queue `job` to save it to `path`. Ask `snapshot_fits` first.

    `job` must not keep the snapshot, because its memory is reused.
    """
    pool, size = _pool, sum(part.size for part in parts)
    with pool.lock:
        try:
            buffer = _take_buffer(pool, size)
        except OSError as error:
            raise save_error(error, path, needed=size) from None
        with collector_paused():
            snapshot = Snapshot(parts, buffer)

        def run() -> None:
            try:
                job(snapshot)
            finally:
                pool.idle.append(buffer)

        future = pending.submit(absolute(path), run)
    pending.raise_uncollected(but=future)
    return future


def _take_buffer(pool: _BufferPool, size: int) -> StagingBuffer:
    """Return the smallest idle buffer that fits, or a new one. If memory is short, wait for a save to release one."""
    while True:
        saves = pending.unfinished()
        if fitting := [buffer for buffer in pool.idle if len(buffer.memory) >= size]:
            pool.idle.remove(buffer := min(fitting, key=lambda buffer: len(buffer.memory)))
            return buffer
        if not saves or (len(saves) < _MAX_BUFFERS and size <= free_memory() * _SECOND_BUFFER_SHARE):
            pool.idle.clear()
            buffer = StagingBuffer(size)
            pool.largest = max(len(buffer.memory), pool.largest if saves else 0)
            return buffer
        futures.wait(saves[:1])
