"""Where this process runs, so that a fix can be worded for it."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torchward.causes import Platform


def current_platforms() -> frozenset[Platform]:
    return platforms_of(os.environ, sys.platform)


def platforms_of(environ: Mapping[str, str], system: str, root: str = "/") -> frozenset[Platform]:
    """Podman counts as Docker, whose flags it takes. Compose leaves no sign inside its containers."""

    def exists(*paths: str) -> bool:
        return any(os.path.exists(os.path.join(root, path)) for path in paths)

    signs: dict[Platform, bool] = {
        "kubernetes": "KUBERNETES_SERVICE_HOST" in environ or exists("var/run/secrets/kubernetes.io"),
        "kaggle": "KAGGLE_KERNEL_RUN_TYPE" in environ,
        "slurm": "SLURM_JOB_ID" in environ,
        "lsf": "LSB_JOBID" in environ,
        "notebook": "JPY_PARENT_PID" in environ,
        "windows": system == "win32",
        "macos": system == "darwin",
    }
    # Kaggle's image is built on Colab's, and keeps its variables.
    signs["colab"] = "COLAB_RELEASE_TAG" in environ and not signs["kaggle"]
    # On these, somebody else starts the container, so Docker's flags would be of no use.
    hosted = signs["kubernetes"] or signs["colab"] or signs["kaggle"]
    signs["docker"] = not hosted and exists(".dockerenv", "run/.containerenv")
    return frozenset(name for name, seen in signs.items() if seen)
