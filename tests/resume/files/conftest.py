import json
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

IMPORTS = "import csv, glob, gzip, json, logging, os, pickle, shutil, sys, tempfile, time\nfrom pathlib import Path\n"


class FileJob:
    """A script under the stand-in engine, with a working folder of its own."""

    def __init__(self, root, name="work"):
        self.root, self.work, self.state = root, root / name, root / f"{name}-state"
        self.work.mkdir()
        self.state.mkdir()
        self.environment = {}

    def write(self, script):
        (self.root / "script.py").write_text(IMPORTS + textwrap.dedent(script))

    def run(self, expect=None, **plan):
        plan |= {"folder": str(self.state), "attempt": os.urandom(4).hex()}
        result = subprocess.run(
            [sys.executable, Path(__file__).with_name("engine.py"), self.root / "script.py"],
            cwd=self.work,
            env=os.environ | self.environment | {"PLAN": json.dumps(plan), "TMPDIR": str(self.root)},
            capture_output=True,
            text=True,
        )
        if expect is None:
            expect = 125 if plan.get("refuse") else -signal.SIGKILL if "kill" in plan else 0
        assert result.returncode == expect, result.stderr
        return result

    def contents(self):
        return {str(path.relative_to(self.work)): _contents(path) for path in self.work.rglob("*")}

    def everything(self):
        """The job's files and the resume folder, with what shows that a file has been written again."""
        return {
            path: (_contents(path), path.is_dir() or (path.lstat().st_mtime_ns, path.lstat().st_ino))
            for path in [*self.work.rglob("*"), *self.state.rglob("*")]
        }

    def unbroken(self):
        job = FileJob(self.root, "unbroken")
        job.environment = self.environment
        job.run(plain=True)
        return job.contents()

    def removed_rows(self):
        return {
            path.name: path.read_bytes() for path in self.state.glob("files/rolled-back/*/rows/**/*") if path.is_file()
        }


def _contents(path):
    return os.readlink(path) if path.is_symlink() else None if path.is_dir() else path.read_bytes()


@pytest.fixture
def job(tmp_path):
    return FileJob(tmp_path)
