"""What the platform tests need of the machine, and the programs that they download once and never install."""

import fcntl
import functools
import hashlib
import inspect
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "torchward-tests"
DOWNLOADS = []


def require(condition, what):
    """Skip the test unless `condition` holds. With `REQUIRE_PLATFORMS` set, as in CI, fail it instead."""
    if not condition:
        (pytest.fail if os.environ.get("REQUIRE_PLATFORMS") else pytest.skip)(f"needs {what}")


def require_root():
    require(sys.platform == "linux" and os.geteuid() == 0, "root on Linux")


def call(*command, **options):
    """Run one step of a set-up and return its output. A failure raises, and shows that output."""
    done = subprocess.run(list(map(str, command)), stdin=subprocess.DEVNULL, capture_output=True, text=True, **options)
    if done.returncode:
        raise RuntimeError(f"{' '.join(done.args)} exited with {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout


def cached(fill):
    """Turn `fill(folder)` into a function without arguments that returns the filled folder.

    `fill` runs once, however many processes ask at a time, and again when its source changes.
    """

    @functools.wraps(fill)
    def filled():
        version = hashlib.sha256(inspect.getsource(fill).encode()).hexdigest()[:8]
        folder = CACHE / f"{fill.__name__}-{version}"
        CACHE.mkdir(parents=True, exist_ok=True)
        with open(folder.with_suffix(".lock"), "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (folder.is_dir() and folder.with_suffix(".done").exists()):
                folder.with_suffix(".done").unlink(missing_ok=True)
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                fill(folder)
                folder.with_suffix(".done").touch()
        return folder

    DOWNLOADS.append(filled)
    return filled


def unpack_debian(folder, *packages, dependencies=True):
    """Unpack Debian packages in `folder`, with those of their dependencies that this machine lacks."""
    require(shutil.which("apt-get"), "apt-get")
    if dependencies:
        plan = call("apt-get", "--simulate", "--no-install-recommends", "install", *packages)
        packages = {*packages, *(line.split()[1] for line in plan.splitlines() if line.startswith("Inst "))}
    with tempfile.TemporaryDirectory() as archives:
        call("apt-get", "-o", "APT::Sandbox::User=root", "download", *sorted(packages), cwd=archives)
        for archive in Path(archives).iterdir():
            call("dpkg", "--extract", archive, folder)


def create_conda_environment(folder, *arguments, env=None):
    """Make `folder` an environment of conda-forge's packages. `arguments` go to `micromamba create`."""
    require(shutil.which("micromamba"), "micromamba")
    if folder.is_dir():
        folder.rmdir()  # micromamba refuses a folder that it did not make.
    options = ["--yes", "--quiet", "--prefix", folder, "--override-channels", "--channel", "conda-forge"]
    call("micromamba", "create", *options, *arguments, env={**os.environ, **(env or {})})
