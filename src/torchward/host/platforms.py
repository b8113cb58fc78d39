"""Where this process runs, so that a fix can be worded for it."""

import os
import sys

from torchward.causes import Platform


def current_platforms() -> frozenset[Platform]:
    signs: dict[Platform, bool] = {
        "docker": os.path.exists("/.dockerenv"),
        "kubernetes": "KUBERNETES_SERVICE_HOST" in os.environ,
        "slurm": "SLURM_JOB_ID" in os.environ,
        "windows": sys.platform == "win32",
        "macos": sys.platform == "darwin",
    }
    return frozenset(name for name, seen in signs.items() if seen)
