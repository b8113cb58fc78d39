"""The saves that are still being written: their order, the wait for them at exit, and failures that nobody saw."""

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

_EXIT_CODE = 1


class _Save(Future[None]):
    """A future that knows whether anyone has looked at its outcome."""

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


class _Queue:
    def __init__(self) -> None:
        self.writer: ThreadPoolExecutor | None = None
        self.saves: dict[_Save, None] = {}  # In order: those under way, and those that failed unseen.
        self.writing = threading.local()


_queue = _Queue()


def _start_afresh() -> None:
    """A forked child has no writer thread, and its parent's saves are none of its business."""
    global _queue
    _queue = _Queue()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_start_afresh)


def submit(path: str, job: Callable[[], object]) -> Future[None]:
    """Run `job` after those submitted before it. Where no thread can be had, as at exit, it runs and raises here."""
    save, queue = _Save(path), _queue
    if (writer := queue.writer or _start_writer()) is not None:
        with suppress(RuntimeError):
            writer.submit(_run, save, job)
            queue.saves[save] = None
            return save
    wait_for()
    job()
    save.set_result(None)
    return save


def under_way() -> list[_Save]:
    """The unfinished saves, oldest first. None on the writer thread, whose callbacks would wait for themselves."""
    if getattr(_queue.writing, "here", False):
        return []
    return [save for save in list(_queue.saves) if not save.done()]


def wait_for(path: str | None = None) -> None:
    """Wait for the saves to `path`, under any of its names, or for all."""
    if saves := under_way():
        futures.wait([save for save in saves if path is None or _same_file(path, save.path)])


def raise_uncollected(but: Future[None] | None = None) -> None:
    """Raise the oldest failure that nobody has seen."""
    for save in _uncollected():
        if save is not but:
            save.result()


def _same_file(path: str, other: str) -> bool:
    with suppress(OSError):
        if os.path.samefile(path, other):
            return True
    return os.path.realpath(path) == os.path.realpath(other)


def _uncollected() -> list[_Save]:
    saves = _queue.saves
    finished = [save for save in list(saves) if save.done()]
    for save in finished:
        if save.collected or save.error is None:
            saves.pop(save, None)
    return [save for save in finished if save in saves]


def _start_writer() -> ThreadPoolExecutor | None:
    try:
        # Unlike atexit, this also runs in a multiprocessing child, and while executors (fsspec's too) still take work.
        threading._register_atexit(_finish)  # type: ignore[attr-defined]
        writer = ThreadPoolExecutor(1, "torchward-save")
        writer.submit(setattr, _queue.writing, "here", True)
    except RuntimeError:
        return None
    _queue.writer = writer
    return writer


def _run(save: _Save, job: Callable[[], object]) -> None:
    try:
        job()
    except BaseException as error:
        save.error = error
        save.set_exception(error)
    else:
        save.set_result(None)


def _finish() -> None:
    try:
        wait_for()
    except KeyboardInterrupt:
        _say("torchward: interrupted while waiting for a background save, which is abandoned")
        _exit_now(130)
    if failed := _uncollected():
        for save in failed:
            error = save.exception()
            shown = traceback.format_exception_only if isinstance(error, SaveError) else traceback.format_exception
            _say(f"torchward: the background save of {printable(save.path)} failed\n{''.join(shown(error)).rstrip()}")
        _fail_at_exit()


def _fail_at_exit() -> None:
    """Python lets no exit handler set the exit code. C's run last, after the job's own, with its files closed."""
    if sys.platform != "win32" and multiprocessing.parent_process() is None:
        with suppress(OSError, AttributeError):
            libc = ctypes.CDLL(None)
            libc["__cxa_atexit"](libc._exit, ctypes.c_void_p(_EXIT_CODE), None)
            libc["__cxa_atexit"](libc.fflush, None, None)
            return
    _exit_now(_EXIT_CODE)


def _exit_now(code: int) -> None:
    for output in (sys.stdout, sys.stderr):
        with suppress(Exception):
            output.flush()
    os._exit(code)


def _say(text: str) -> None:
    with suppress(Exception):  # Standard error may be closed, or on the disk that is full.
        print(text, file=sys.stderr, flush=True)
