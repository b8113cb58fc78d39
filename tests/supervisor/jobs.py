"""Running small jobs under `run`, and acting on them while they run."""

import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from contextlib import suppress

import psutil

from tests.support.processes import TORCHWARD, run

PATIENCE_SECONDS = 240
FAST_CLOCK = """
import time, torchward.cli
time.monotonic = lambda real=time.monotonic: real() * {speed}
torchward.cli.main()
"""


class Jobs:
    """Each job is a script in `folder`, which is also where it runs. Its record goes to `folder/record`."""

    def __init__(self, folder):
        self.folder = folder
        self._started = []

    def script(self, source, name="job.py"):
        (self.folder / name).write_text("import os, signal, subprocess, sys, time\n" + textwrap.dedent(source))
        return [sys.executable, name]

    def command(self, job, *options):
        job = self.script(job) if isinstance(job, str) else job
        return [*TORCHWARD, "run", "--record", str(self.folder / "record"), *map(str, options), "--", *map(str, job)]

    def run(self, job, *options, **keywords):
        return run(*self.command(job, *options), cwd=self.folder, **keywords)

    def shell(self, line, job, *options, mounts=None):
        """Run a line of bash in which `"$@"` is `run` with the job."""
        return (mounts.run if mounts else run)(
            "bash", "-c", line, "bash", *self.command(job, *options), cwd=self.folder
        )

    def start(self, job, *options, mounts=None, ignored=(), clock_speed=1, own_session=True):
        """Start `run` in a session of its own. Returns once the job has printed a line, which is kept as `ready`.

        `run` starts with the signals in `ignored` ignored, and its monotonic clock goes `clock_speed` times as fast.
        Without `own_session` it only has a process group of its own, which lets SIGTSTP suspend it.
        """
        command = self.command(job, *options)
        if clock_speed != 1:
            command[: len(TORCHWARD)] = sys.executable, "-c", FAST_CLOCK.format(speed=clock_speed)
        inside = [*mounts.enter, "sh", "-c", 'cd "$0" && exec "$@"', self.folder] if mounts else []
        process = subprocess.Popen(
            [*inside, *command],
            cwd=self.folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=lambda: (os.setsid() if own_session else os.setpgid(0, 0), default_signals(ignored)),
        )
        self._started.append(process)
        process.ready = process.stdout.readline()
        assert process.ready, process.stderr.read()
        wait_until(lambda: has_noted(self.folder, "attempt-started"))  # A quick job is ready before `run` is.
        return process

    @property
    def report(self):
        return json.loads((self.folder / "record" / "report.json").read_text())

    @property
    def answer(self):
        first = self.report["findings"][0]
        return first["cause"], first["confidence"], first["severity"]

    def close(self):
        for process in self._started:
            if process.poll() is None:
                for child in psutil.Process(process.pid).children(recursive=True):
                    with suppress(psutil.Error):
                        child.kill()
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            process.stdout.close()
            process.stderr.close()


def has_noted(folder, kind):
    return any(f'"{kind}"' in path.read_text() for path in (folder / "record").glob("*.jsonl"))


def default_signals(ignored=()):
    """A shell ignores these for a command that it starts in the background, such as the tests."""
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)
    for number in ignored:
        signal.signal(number, signal.SIG_IGN)


def finish(process):
    stdout, stderr = process.stdout.read(), process.stderr.read()
    return subprocess.CompletedProcess(process.args, process.wait(PATIENCE_SECONDS), stdout, stderr)


def alive(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    return False


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
