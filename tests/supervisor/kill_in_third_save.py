"""Usage: kill_in_third_save.py SCRIPT FOLDER. Runs SCRIPT, and the first time sends it SIGKILL in mid-write.

The jobs save every ten steps. After step 30, a limit on file size makes the kernel signal the next large write.
"""

import itertools
import os
import resource
import runpy
import signal
import sys

from torch.optim.optimizer import register_optimizer_step_post_hook

steps = itertools.count(1)


def arm(*_):
    if next(steps) == 30 and not os.path.exists("killed"):
        open("killed", "w").close()
        signal.signal(signal.SIGXFSZ, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))


if os.environ.get("RANK", "1") == "1":
    register_optimizer_step_post_hook(arm)
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
