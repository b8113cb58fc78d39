"""Run torchward and jobs as real processes, on real small file systems."""

import functools
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SHARED = ROOT.parent / "shared"
TORCHWARD = [sys.executable, "-m", "torchward"]

needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="needs ../shared")


def run(*command, env=None, timeout=300, **options):
    """Run a command to its end, and capture its text. `env` adds to this process's environment."""
    if "input" not in options:
        options.setdefault("stdin", subprocess.DEVNULL)
    options.setdefault("text", True)
    environment = {**os.environ, **{name: str(value) for name, value in (env or {}).items()}}
    return subprocess.run(list(map(str, command)), env=environment, timeout=timeout, capture_output=True, **options)


def torchward(*arguments, **options):
    return run(*TORCHWARD, *arguments, **options)


@functools.cache
def _can_mount():
    return sys.platform == "linux" and run("sh", "-c", "unshare -Urm mount -t tmpfs tmpfs /tmp").returncode == 0


class Mounts:
    """A private mount namespace that lasts for a test. Prefix a command with `enter` to run it inside."""

    def __init__(self):
        if not _can_mount():
            pytest.skip("needs user and mount namespaces")
        self._holder = subprocess.Popen(
            ["unshare", "-Urm", "sh", "-c", "echo; exec cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self._holder.stdout.readline()
        self.enter = ["nsenter", "-t", str(self._holder.pid), "-U", "-m", "--preserve-credentials", "--"]

    def run(self, *command, cwd=None, **options):
        change = f'cd {shlex.quote(str(cwd or Path.cwd()))} && exec "$@"'
        return run(*self.enter, "sh", "-c", change, "sh", *command, **options)

    def tmpfs(self, path, options):
        """Mount a tmpfs (`size=8m`, `nr_inodes=9`, `ro`) at `path`. Returns the path by which the test sees it."""
        self.run("mkdir", "-p", path, check=True)
        self.run("mount", "-t", "tmpfs", "-o", options, "tmpfs", path, check=True)
        return self.outside(path)

    def remount(self, path, options):
        self.run("mount", "--options-mode=ignore", "-o", f"remount,{options}", path, check=True)

    def outside(self, path):
        return Path(f"/proc/{self._holder.pid}/root{path}")

    def close(self):
        self._holder.communicate()
