"""A job that runs out of memory, in the way that its first argument names."""

import os
import sys
import time


def grow(step, pause):
    held = []
    while True:
        held.append(b"x" * step)
        time.sleep(pause)


if __name__ == "__main__":
    how = sys.argv[1]
    if os.environ.get("FIXED"):
        sys.exit()
    while how != "at-once" and not os.path.exists("/run/watched"):  # The test makes it once `run` has a sample.
        time.sleep(0.2)
    if how == "slowly":
        grow(2_000_000, 0.1)
    if how == "at-once" or os.fork() == 0:
        grow(500_000_000, 0)
    os.wait()
    if how == "child-then-bug":
        raise KeyError("result")
