"""Looking at the main thread from another thread, without making it run any code."""

import ctypes
import gc
import os
import re
import sys
import threading
from contextlib import suppress
from functools import lru_cache
from types import FrameType

from torchward.guard.internals import is_cuda_started
from torchward.record import events

_MOST_FRAMES = 200
_ADD_PENDING_CALL, _REVERSE = ctypes.pythonapi["Py_AddPendingCall"], ctypes.pythonapi["PyList_Reverse"]
_LIBRARY = re.compile(r"[/\\](?:site-packages|dist-packages)[/\\]|^<(?!string|stdin)")
_LIBRARY_FOLDERS = (os.path.dirname(os.__file__) + os.sep, os.path.dirname(os.path.dirname(events.__file__)) + os.sep)
_COLLECTIVE_FILE = re.compile(r"[/\\]torch[/\\]distributed[/\\](?:distributed_c10d|c10d_logger)\.py")
_DATA_FILE = re.compile(r"[/\\]torch[/\\]utils[/\\]data[/\\]|-packages[/\\](?:datasets|torchdata|webdataset)[/\\]")
_DATA_FUNCTION = re.compile(r"(?:^|_)(?:get|next|load|fetch|read|make|sample)_\w*(?:batch|data|sample)|collate")


class MainThread:
    def __init__(self) -> None:
        self._ident, self._native_id = threading.main_thread().ident or 0, os.getpid()
        self._marker = [False, True]
        ctypes.pythonapi["Py_IncRef"](ctypes.py_object(self._marker))  # A pending call may outlive this object.
        self._is_marked = False

    def position(self) -> events.Position:
        frames: list[tuple[str, int, str]] = []
        frame = self._innermost_frame()
        while frame is not None and len(frames) < _MOST_FRAMES:
            frames.append((frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name))
            frame = frame.f_back
        threads = [each.native_id for each in threading.enumerate() if each.ident != self._ident and each.native_id]
        return events.Position(frames[::-1], not self._has_run_python(), is_cuda_started(sys.modules), threads)

    def activity(self) -> tuple[str, str, tuple[str, int] | None]:
        """Return the `place`, `doing` and `innermost` of a `RankSample`."""
        place, doing, frame = "", "compute", self._innermost_frame()
        innermost = (frame.f_code.co_filename, frame.f_lineno or 0) if frame and is_cuda_started(sys.modules) else None
        while frame is not None:
            code = frame.f_code
            is_users, kind = _classify(code.co_filename, code.co_name)
            if is_users and not place:
                place = f"{os.path.basename(code.co_filename)}:{frame.f_lineno}"
            if kind and doing == "compute":
                doing = kind
            frame = frame.f_back
        return place, doing, innermost

    def scheduling(self) -> tuple[float, float]:
        """Return the seconds for which the thread has run, and for which it has waited for a core. Only Linux tells."""
        with suppress(OSError, ValueError):
            descriptor = os.open(f"/proc/self/task/{self._native_id}/schedstat", os.O_RDONLY)
            try:
                running, delayed, _ = os.read(descriptor, 100).split()
            finally:
                os.close(descriptor)
            return int(running) / 1e9, int(delayed) / 1e9
        return 0.0, 0.0

    def _innermost_frame(self) -> FrameType | None:
        # In Python 3.11, a collection inside `_current_frames` can deadlock: python/cpython#106883.
        if must_pause := (3, 11) <= sys.version_info < (3, 12) and gc.isenabled():
            gc.disable()
        try:
            return sys._current_frames().get(self._ident)
        finally:
            if must_pause:
                gc.enable()

    def _has_run_python(self) -> bool:
        """Tell one long wait from a loop that spends nearly all its time on one line, which stacks cannot.

        The main thread makes a pending call at its next bytecode. This one is a C function that reverses the marker,
        so it cannot raise, and no Python code runs.
        """
        if self._is_marked and not self._marker[0]:
            return False
        self._marker[:] = False, True
        self._is_marked = _ADD_PENDING_CALL(_REVERSE, ctypes.py_object(self._marker)) == 0
        return True


@lru_cache(maxsize=4096)
def _classify(path: str, function: str) -> tuple[bool, str | None]:
    """Return whether a frame is in the user's own code, and whether it shows a collective or the loading of data."""
    is_users = not (_LIBRARY.search(path) or path.startswith(_LIBRARY_FOLDERS))
    if _COLLECTIVE_FILE.search(path):
        return is_users, "collective"
    return is_users, "data" if _DATA_FILE.search(path) or (is_users and _DATA_FUNCTION.search(function)) else None
