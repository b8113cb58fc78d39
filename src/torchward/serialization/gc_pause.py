"""Holding off Python's cycle collector while a checkpoint is pickled or unpickled.

Both make a dozen containers for each tensor and free none. That sets off one full collection after another, each
through every object of the process, for nothing: a third of the time that many small tensors take.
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
    os.register_at_fork(after_in_child=_resume)  # Another thread may fork, and the pausing one is not in the child.
