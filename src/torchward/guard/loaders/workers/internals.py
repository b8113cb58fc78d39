"""The private names of torch's DataLoader and of `multiprocessing` that this package uses. Tested on 2.1 and 2.13."""

import functools
import os
import queue
import select
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torchward.guard.internals import Wrap
from torchward.guard.safety import require_parameters

_METHODS = {"start": "__init__", "begin_epoch": "_reset", "receive": "_get_data", "poll": "_try_get_data"}
_WORKER_ARGUMENTS = (
    *("dataset_kind", "dataset", "index_queue", "data_queue", "done_event", "auto_collation", "collate_fn"),
    *("drop_last", "base_seed", "init_fn", "worker_id", "num_workers", "persistent_workers", "shared_seed"),
)
_CONTEXT = "_DataLoader__multiprocessing_context"
_CHECK_MILLISECONDS = 500
_DYING_SECONDS = 1.0


def _utils() -> Any:
    return sys.modules["torch.utils.data._utils"]


def require_known_worker_loop() -> None:
    require_parameters(_utils().worker._worker_loop, *_WORKER_ARGUMENTS)


def iterator_class(dataloader: Any) -> Any:
    return dataloader._MultiProcessingDataLoaderIter


def wrap_methods(kind: Any, **wrappers: Callable[..., Any]) -> None:
    """Replace each of `_METHODS` with `wrapper(original, iterator, ...)`."""

    def wrapped(wrapper: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
        return functools.wraps(original)(lambda *args, **options: wrapper(original, *args, **options))

    originals = {name: getattr(kind, _METHODS[name]) for name in wrappers}
    for name, wrapper in wrappers.items():
        setattr(kind, _METHODS[name], wrapped(wrapper, originals[name]))


def wrap_set_worker_pids(wrap: Wrap) -> None:
    _utils().signal_handling._set_worker_pids = wrap(_utils().signal_handling._set_worker_pids)


# Workers


class NoProcess:
    """Stands in for a worker that is not started, because the loader goes on with fewer."""

    pid = exitcode = None

    def is_alive(self) -> bool:
        return True

    def start(self, timeout: float | None = None) -> None:
        pass

    join = terminate = kill = start


def context_of(loader: Any) -> Any:
    return loader.multiprocessing_context or sys.modules["torch.multiprocessing"]


@contextmanager
def only_first_workers(loader: Any, count: int | None) -> Iterator[None]:
    """Have an iterator that starts in this block start only `count` workers. None means all."""
    if count is None:
        yield
        return
    context, own = context_of(loader), vars(loader)[_CONTEXT]

    class Limited:
        Queue, Event = staticmethod(context.Queue), staticmethod(context.Event)

        def Process(self, target: Any, args: Any) -> Any:
            is_wanted = args[_WORKER_ARGUMENTS.index("worker_id")] < count
            return context.Process(target=target, args=args) if is_wanted else NoProcess()

    vars(loader)[_CONTEXT] = Limited()
    try:
        yield
    finally:
        vars(loader)[_CONTEXT] = own


def start_worker(iterator: Any, context: Any, number: int, seed: int, channels: tuple[Any, Any, Any]) -> Any:
    """Start a worker as `iterator` did. `channels` are its queues of indices and of results, and its stop event."""
    own = (iterator._auto_collation, iterator._collate_fn, iterator._drop_last, seed, iterator._worker_init_fn, number)
    shared = (iterator._num_workers, iterator._persistent_workers, iterator._shared_seed)
    arguments = (iterator._dataset_kind, iterator._dataset, *channels, *own, *shared)
    process = context.Process(target=_utils().worker._worker_loop, args=arguments, daemon=True)
    process.start()
    return process


def base_seed(iterator: Any) -> int:
    return int(iterator._base_seed)


def workers_and_queues(iterator: Any) -> tuple[list[Any], list[Any], Any]:
    """Return the iterator's own lists of processes and of queues to them, and the queue that brings batches back."""
    return iterator._workers, iterator._index_queues, iterator._worker_result_queue


def worker_flags(iterator: Any) -> list[bool]:
    """Return the iterator's own list of which workers it still expects batches from."""
    return iterator._workers_status  # type: ignore[no-any-return]


def pin_thread_arguments(iterator: Any) -> tuple[Any, ...] | None:
    """Return the arguments of the thread that pins batches. A thread drops them when it ends."""
    return getattr(iterator._pin_memory_thread, "_args", None) if iterator._pin_memory else None


def replace_stop_event(iterator: Any, context: Any) -> Any:
    """Give the iterator a new stop event, and return it. A killed worker may hold the lock of the old one."""
    iterator._workers_done_event = context.Event()
    return iterator._workers_done_event


def replace_results(iterator: Any, results: Any, pin_arguments: tuple[Any, ...] | None) -> None:
    """Have the iterator read from new workers."""
    old = iterator._worker_result_queue
    iterator._worker_result_queue = iterator._data_queue = results
    old.cancel_join_thread()
    if pin_arguments is None:
        old.close()
        return
    iterator._pin_memory_thread_done_event.set()
    iterator._data_queue, iterator._pin_memory_thread_done_event = queue.Queue(), threading.Event()
    _, _, device_index, _, device = pin_arguments
    arguments = (results, iterator._data_queue, device_index, iterator._pin_memory_thread_done_event, device)
    iterator._pin_memory_thread = threading.Thread(
        target=_utils().pin_memory._pin_memory_loop, args=arguments, daemon=True
    )
    iterator._pin_memory_thread.start()


def keep_reads_from_hanging(results: Any, has_dead_worker: Callable[[], object]) -> None:
    """Make `results.get` raise `Empty` if a worker died while it was sending a batch.

    The rest of that message never comes, and its tensors' descriptors can be had only from the dead process.
    """
    reader, is_broken = results._reader, False
    receive, get = weakref.WeakMethod(getattr(reader, "_recv", reader.recv)), weakref.WeakMethod(results.get)

    def read(descriptor: int, size: int) -> bytes:
        if sys.platform == "win32":
            raise NotImplementedError
        waiting = select.poll()
        waiting.register(descriptor, select.POLLIN)
        while not waiting.poll(_CHECK_MILLISECONDS):
            if has_dead_worker():
                raise EOFError
        return os.read(descriptor, size)

    def get_unless_broken(block: bool = True, timeout: float | None = None) -> Any:
        nonlocal is_broken
        if is_broken:
            time.sleep(0.01)
            raise queue.Empty
        try:
            return get()(block, timeout)  # type: ignore[misc]
        except (OSError, EOFError, RuntimeError):
            deadline = time.monotonic() + _DYING_SECONDS  # Its descriptors close before it can be waited for.
            while not (is_broken := bool(has_dead_worker())):
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.01)
            raise queue.Empty from None

    if hasattr(reader, "_recv") and hasattr(select, "poll"):  # Windows' pipes carry whole messages.
        reader._recv = lambda size: receive()(size, read)  # type: ignore[misc]
    results.get = get_unless_broken


# Batches


def is_epoch_start(message: object) -> bool:
    """Whether `message` tells a persistent worker to begin an epoch. The worker answers with `(message, None)`."""
    return isinstance(message, _utils().worker._ResumeIteration)


def receive_unwatched(iterator: Any) -> Any:
    """Return the next `(number, batch)` from the workers, without counting it. Raises `RuntimeError` if one dies."""
    while not (result := iterator._try_get_data())[0]:
        pass
    return result[1]


def is_end_of_stream(batch: object) -> bool:
    return isinstance(batch, _utils().worker._IterableDatasetStopIteration)


def is_stream(iterator: Any) -> bool:
    return bool(iterator._dataset_kind != 0)


def dataset_of(iterator: Any) -> Any:
    return iterator._dataset


def has_batches(iterator: Any) -> bool:
    """Whether each request to a worker is a list of indices, and not a single one."""
    return bool(iterator._auto_collation)


def prefetch_factor(iterator: Any) -> int:
    return int(iterator._prefetch_factor)


def is_owed(iterator: Any, number: int) -> bool:
    """Whether the training loop has yet to get this batch."""
    return number in iterator._task_info


def discard_result(iterator: Any, number: int) -> None:
    """Drop a batch that arrived ahead of its turn, and expect it again."""
    if len(iterator._task_info[number]) == 2:
        iterator._task_info[number] = iterator._task_info[number][:1]
        iterator._tasks_outstanding += 1


def load_here(iterator: Any, indices: Any) -> Any:
    """Load a batch in this process. An error is returned in the form that the iterator raises in the training loop."""
    try:
        fetcher = _utils().fetch._MapDatasetFetcher(
            iterator._dataset, iterator._auto_collation, iterator._collate_fn, iterator._drop_last
        )
        batch = fetcher.fetch(indices)
        return _utils().pin_memory.pin_memory(batch) if iterator._pin_memory else batch
    except Exception:
        return sys.modules["torch._utils"].ExceptionWrapper(where="in the main process")
