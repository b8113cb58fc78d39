"""Pausing Python's garbage collector while a checkpoint is pickled or unpickled.

Both create a dozen containers for each tensor and free none. That triggers repeated full collections, which find
nothing and take a third of the time for a checkpoint of many small tensors.
"""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_paused_by_us = False


@contextmanager
def collector_paused() -> Iterator[None]:
    global _paused_by_us
    if not gc.isenabled():
        yield
        return
    try:
        _paused_by_us = True
        gc.disable()
        yield
    finally:
        _resume()


def _resume() -> None:
    global _paused_by_us
    if _paused_by_us:
        _paused_by_us = False
        gc.enable()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_resume)  # The thread that paused it does not exist in a forked child.
