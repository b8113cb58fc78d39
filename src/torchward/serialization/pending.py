"""The queue of background saves: their order, the wait for them at exit, and failures that nobody has looked at."""

import ctypes
import multiprocessing
import os
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from torchward.findings import SaveError, printable
from torchward.findings.debug import debug

_EXIT_CODE_FAILED = 1
_EXIT_CODE_INTERRUPTED = 130


class _SaveFuture(Future[None]):
    """A future that cannot be cancelled, and that records whether anyone has collected its outcome."""

    def __init__(self, path: str) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()
        self.path = path
        self.error: BaseException | None = None
        self.collected = False

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.collected = True
        return error

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        super().result()


class _SaveQueue:
    def __init__(self) -> None:
        self.writer: ThreadPoolExecutor | None = None
        self.saves: dict[_SaveFuture, None] = {}  # An ordered set of the unfinished saves and uncollected failures.
        self.this_thread = threading.local()


_queue = _SaveQueue()


def _reset_after_fork() -> None:
    """A forked child has no writer thread, and must not wait for its parent's saves or report their failures."""
    global _queue
    _queue = _SaveQueue()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_reset_after_fork)


def submit(path: str, job: Callable[[], object]) -> Future[None]:
    """Queue `job`, which saves to `path`. If no thread can be started, as in an exit handler, use `run_now`."""
    save, queue = _SaveFuture(path), _queue
    try:
        (queue.writer or _start_writer()).submit(_run, save, job)
    except RuntimeError as error:
        debug("saving %s in the foreground: %s", path, error)
    else:
        queue.saves[save] = None
        return save
    return run_now(path, job)


def run_now(path: str, job: Callable[[], object]) -> Future[None]:
    """Run `job` on this thread once the queued saves have finished. Its error is raised here."""
    wait_for()
    job()
    save = _SaveFuture(path)
    save.set_result(None)
    return save


def unfinished() -> list[_SaveFuture]:
    """Return the unfinished saves, oldest first. The writer thread sees none, or a callback would wait for itself."""
    if getattr(_queue.this_thread, "is_writer", False):
        return []
    return [save for save in list(_queue.saves) if not save.done()]


def wait_for(path: str | None = None) -> None:
    """Wait for the saves to `path`, under any of its names. With no path, wait for all saves."""
    if saves := unfinished():
        futures.wait([save for save in saves if path is None or _same_file(path, save.path)])


def raise_uncollected(but: Future[None] | None = None) -> None:
    """Raise the oldest failure that nobody has collected, other than that of `but`."""
    for save in _uncollected_failures():
        if save is not but:
            save.result()


def print_to_stderr(text: str) -> None:
    with suppress(Exception):  # Standard error may be closed, or on the disk that is full.
        print(f"torchward: {text}", file=sys.stderr, flush=True)


def _same_file(path: str, other: str) -> bool:
    with suppress(OSError):
        if os.path.samefile(path, other):
            return True
    return os.path.realpath(path) == os.path.realpath(other)


def _uncollected_failures() -> list[_SaveFuture]:
    """Return the failed saves that nobody has collected, and forget the other finished ones."""
    saves = _queue.saves
    finished = [save for save in list(saves) if save.done()]
    for save in finished:
        if save.collected or save.error is None:
            saves.pop(save, None)
    return [save for save in finished if save in saves]


def _start_writer() -> ThreadPoolExecutor:
    # Unlike `atexit`, this also runs in a multiprocessing child, and while executors (fsspec's too) still accept work.
    threading._register_atexit(_wait_at_exit)  # type: ignore[attr-defined]
    writer = ThreadPoolExecutor(1, "torchward-save")
    writer.submit(setattr, _queue.this_thread, "is_writer", True)
    _queue.writer = writer
    return writer


def _run(save: _SaveFuture, job: Callable[[], object]) -> None:
    try:
        job()
    except BaseException as error:
        save.error = error
        save.set_exception(error)
    else:
        save.set_result(None)


def _wait_at_exit() -> None:
    try:
        wait_for()
    except KeyboardInterrupt:
        print_to_stderr("interrupted while waiting for a background save, which is abandoned")
        _exit_now(_EXIT_CODE_INTERRUPTED)
    if failures := _uncollected_failures():
        for save in failures:
            error = save.exception()
            show = traceback.format_exception_only if isinstance(error, SaveError) else traceback.format_exception
            print_to_stderr(f"the background save of {printable(save.path)} failed\n{''.join(show(error)).rstrip()}")
        _set_failing_exit_code()


def _set_failing_exit_code() -> None:
    """Make the process exit with code 1, if possible after its own exit handlers have run and its files are closed.

    A Python exit handler cannot change the exit code, so this registers a C one, which runs after them all.
    """
    if sys.platform != "win32" and multiprocessing.parent_process() is None:
        with suppress(OSError, AttributeError):
            libc = ctypes.CDLL(None)
            libc["__cxa_atexit"](libc._exit, ctypes.c_void_p(_EXIT_CODE_FAILED), None)
            libc["__cxa_atexit"](libc.fflush, None, None)
            return
    _exit_now(_EXIT_CODE_FAILED)


def _exit_now(code: int) -> None:
    for output in (sys.stdout, sys.stderr):
        with suppress(Exception):
            output.flush()
    os._exit(code)
