"""A machine of a test's own: private mounts, network, host name and processes."""

import shlex
import subprocess
import time
from pathlib import Path

from tests.platforms.prerequisites import require, require_root
from tests.support.processes import run

_KINDS = ["--mount", "--net", "--uts", "--ipc"]


class Namespaces:
    """Namespaces with only a loopback interface. All that runs or is mounted in them ends at `close`, or with pytest.

    `env` adds to the environment of every command, and may be changed later.
    """

    def __init__(self, env=None):
        require_root()
        self.env = dict(env or {})
        # bash is process 1: it reaps orphans, and ends when its input does.
        first = ["bash", "-c", "ip link set lo up && echo ready && read"]
        self._holder = subprocess.Popen(
            ["unshare", *_KINDS, "--pid", "--kill-child", "--mount-proc", *first],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        require(self._holder.stdout.readline(), "namespaces and iproute2")
        self.pid = self._holder.pid
        self._started = []

    def command(self, *command, cwd=None, env=None):
        """The command line that runs `command` inside."""
        enter = ["nsenter", "-t", self.pid, *_KINDS, f"--pid=/proc/{self.pid}/ns/pid_for_children", "--"]
        change = ["sh", "-c", f'cd {shlex.quote(str(cwd or Path.cwd()))} && exec env "$@"', "sh"]
        settings = [f"{name}={value}" for name, value in {**self.env, **(env or {})}.items()]
        return list(map(str, [*enter, *change, *settings, *command]))

    def run(self, *command, cwd=None, env=None, **options):
        """Run a command inside to its end, and capture its text."""
        return run(*self.command(*command, cwd=cwd, env=env), **options)

    def shell(self, script, **options):
        """Run a bash script that must succeed, and return its output."""
        done = self.run("bash", "-euc", script, **options)
        assert done.returncode == 0, f"{script}\n{done.stdout}{done.stderr}"
        return done.stdout

    def start(self, *command, log, cwd=None, env=None):
        """Start a command inside, with its output added to the file `log`. The `Popen` is nsenter's, its parent."""
        with open(log, "ab") as output:
            line = self.command(*command, cwd=cwd, env=env)
            self._started.append(subprocess.Popen(line, stdin=subprocess.DEVNULL, stdout=output, stderr=output))
        return self._started[-1]

    def overlay(self, *folders, on="/usr"):
        """Show the files of `folders` in `on`, read-only, as if their packages were installed."""
        layers = ":".join(map(str, [*folders, on]))
        self.shell(shlex.join(["mount", "-t", "overlay", "-o", f"lowerdir={layers}", "overlay", str(on)]))

    def outside(self, path):
        """The path by which the test sees `path` of the inside."""
        return Path(f"/proc/{self.pid}/root{path}")

    def close(self):
        self._holder.communicate()
        for process in self._started:
            process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def wait_for(condition, what, timeout=120):
    """Return the first true result of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {timeout} s for {what}"
        time.sleep(0.1)
    return result
