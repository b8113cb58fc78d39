"""Two ways to be a guarded job: a real new process, or a fork of the test, which saves importing torch again."""

import contextlib
import ctypes
import functools
import json
import mmap
import multiprocessing.forkserver
import os
import resource
import signal
import socket
import subprocess
import sys
import textwrap
import traceback
from pathlib import Path

import pytest

import torchward
from tests.support.processes import run
from torchward.guard.launch import job_environment
from torchward.guard.settings import Settings
from torchward.record import channel, messages

MB = 1 << 20
_NEW_NAMESPACES = 0x10000000 | 0x00020000  # CLONE_NEWUSER | CLONE_NEWNS
_libc = ctypes.CDLL(None, use_errno=True)


def run_guarded(folder, source, *arguments, python=(sys.executable,), env=None, runner=run, **settings):
    """Run a script as `run` would start it, but with no `run` to listen."""
    script = Path(folder, "job.py")
    script.write_text(textwrap.dedent(source))
    environment = job_environment(Settings(**settings), {**os.environ, **(env or {})})
    return runner(*python, script, *arguments, env=environment, cwd=folder)


def forked(test):
    """Run a test in a child process, where it may patch torch, mount file systems and lower limits."""

    @functools.wraps(test)
    def in_child(*args, **fixtures):
        reader, writer = os.pipe()
        if (pid := os.fork()) == 0:
            _be_the_child(functools.partial(test, *args, **fixtures), writer)
        os.close(writer)
        try:
            _, status = os.waitpid(pid, 0)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)  # Its workers, and after a timeout the child itself.
        os.set_blocking(reader, False)  # A worker that outlives the child may still hold the other end.
        with open(reader, "rb") as pipe:
            outcome, text = json.loads(pipe.read() or json.dumps(["failed", f"The child's wait status was {status}."]))
        if outcome == "skipped":
            pytest.skip(text)
        if outcome == "failed":
            pytest.fail(text, pytrace=False)

    return in_child


def _be_the_child(test, writer):
    try:
        os.setpgid(0, 0)
        messages._said = mmap.mmap(-1, len(messages._said))  # Or one test would keep the next from speaking.
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(1)  # The parent's thread pool did not come along.
        _forget_multiprocessing()
        test()
        result = ["passed", ""]
    except pytest.skip.Exception as skip:
        result = ["skipped", str(skip)]
    except BaseException:
        result = ["failed", traceback.format_exc()[-8000:]]
    try:
        os.write(writer, json.dumps(result).encode())
    finally:
        os._exit(0)


def _forget_multiprocessing():
    """An earlier test may have left the parent a fork server and a temporary folder, which a new job would not have."""
    multiprocessing.process.current_process()._config.pop("tempdir", None)
    multiprocessing.forkserver._forkserver.__init__()


def protect(**settings):
    os.environ.update(Settings(**settings).to_environment())
    torchward.protect()


@functools.cache
def _enter_namespaces():
    uid, gid = os.getuid(), os.getgid()
    if sys.platform != "linux" or _libc.unshare(_NEW_NAMESPACES):
        pytest.skip("needs user and mount namespaces")
    try:
        for name, text in (("setgroups", "deny"), ("uid_map", f"0 {uid} 1"), ("gid_map", f"0 {gid} 1")):
            Path("/proc/self", name).write_text(text)
    except PermissionError:
        pytest.skip("needs user and mount namespaces")


def mount(*arguments):
    """Only in a `forked` test, and for it alone."""
    _enter_namespaces()
    subprocess.run(["mount", *map(str, arguments)], check=True)


def tmpfs(path, options):
    Path(path).mkdir(exist_ok=True)
    mount("-t", "tmpfs", "-o", options, "tmpfs", path)
    return Path(path)


def fill(disk, leave=0):
    """Fill a tmpfs from `tmpfs`, and return the file that does it."""
    room = os.statvfs(disk)
    assert os.path.ismount(disk) and room.f_blocks * room.f_frsize <= 256 * MB
    filler = Path(disk, "filler")
    with filler.open("ab") as file:
        file.write(bytes(room.f_bavail * room.f_frsize - leave))
    return filler


def leave_no_room_elsewhere(tmp_path):
    """Mount a tiny disk over each place where a safety or rescue copy could go. `tmp_path` stays as it is."""
    tmpfs(tmp_path / "elsewhere", "size=64k")
    os.environ["XDG_STATE_HOME"] = os.environ["TMPDIR"] = str(tmp_path / "elsewhere")
    for folder in ("/tmp", "/var/tmp", "/dev/shm"):
        tmpfs(f"{folder}/torchward-0", "size=64k")


def give_up_privileges():
    """Make modes count, even for root."""
    assert _libc.capset((ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()) == 0


def limit_file_size(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))


def printed(error):
    return "".join(traceback.format_exception(error))


def files_in(folder):
    """Every file's bytes, by its path in `folder`."""
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def dies_in_child(action):
    """Run `action` in a fork, and return the signal that killed it."""
    if (pid := os.fork()) == 0:
        try:
            action()
        finally:
            os._exit(0)
    return os.WTERMSIG(os.waitpid(pid, 0)[1])


def kill_self(*_):
    os.kill(os.getpid(), signal.SIGKILL)


class Listener:
    """The other end of `record.channel`, for a `forked` test. Make it before `protect`."""

    def __init__(self):
        name = f"torchward-test-{os.urandom(8).hex()}"
        self._server = socket.socket(socket.AF_UNIX)
        self._server.bind(f"\0{name}")
        self._server.listen(64)
        self._server.setblocking(False)
        self._received = {}
        os.environ[channel.ADDRESS_VARIABLE] = f"token {name}"

    def lines(self):
        try:
            while True:
                self._received[self._server.accept()[0]] = b""
        except BlockingIOError:
            pass
        for link in self._received:
            try:
                while data := link.recv(MB, socket.MSG_DONTWAIT):
                    self._received[link] += data
            except BlockingIOError:
                pass
        return [line for data in self._received.values() for line in data.decode().splitlines()]

    def events(self, prefix):
        events = [json.loads(line) for line in self.lines() if line.startswith("{")]
        return [event for event in events if event["event"].startswith(prefix)]
