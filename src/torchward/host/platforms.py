"""Detect the container, scheduler, notebook and operating system, so that fixes can be worded for them."""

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
    """Podman counts as Docker, because it takes the same flags. Compose cannot be detected from inside."""

    def exists(*paths: str) -> bool:
        return any(os.path.exists(os.path.join(root, path)) for path in paths)

    signs: dict[Platform, bool] = {
        "kubernetes": "KUBERNETES_SERVICE_HOST" in environ or exists("var/run/secrets/kubernetes.io"),
        "kaggle": "KAGGLE_KERNEL_RUN_TYPE" in environ,
        "sagemaker": "SM_TRAINING_ENV" in environ or exists("opt/ml/input/config/resourceconfig.json"),
        "vertex": "CLOUD_ML_JOB_ID" in environ or "AIP_CHECKPOINT_DIR" in environ,
        "slurm": "SLURM_JOB_ID" in environ,
        "lsf": "LSB_JOBID" in environ,
        "notebook": "JPY_PARENT_PID" in environ,
        "windows": system == "win32",
        "macos": system == "darwin",
    }
    # Kaggle's image is built on Colab's, and keeps its variables.
    signs["colab"] = "COLAB_RELEASE_TAG" in environ and not signs["kaggle"]
    # On hosted platforms the user does not start the container, so Docker's flags would not help.
    hosted = signs["kubernetes"] or signs["colab"] or signs["kaggle"] or signs["sagemaker"] or signs["vertex"]
    signs["docker"] = not hosted and exists(".dockerenv", "run/.containerenv")
    return frozenset(name for name, seen in signs.items() if seen)
