"""Run a job in forks of the test, on one or more ranks, and send it SIGKILL before each change to a folder in turn."""

import contextlib
import gc
import itertools
import multiprocessing.connection
import os
import shutil
import signal
import socket
import sys
from pathlib import Path

from tests.guard.jobs import files_in, kill_self
from torchward.guard import recovery
from torchward.storage import syscalls

_CHANGES = {"open", "os.link", "os.mkdir", "os.remove", "os.rename", "os.rmdir", "os.symlink"}
_fork = multiprocessing.get_context("fork")


def launch(job, ranks=1, prepare=lambda: None):
    """Run `job` as torchrun would: when one rank dies, so do the rest. Return whether it was killed."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]

    def start(rank):
        gc.freeze()  # A collection would copy every page of the parent.
        prepare()
        if ranks > 1:
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
            os.environ["OMP_NUM_THREADS"] = "1"
            sys.modules["torch.distributed"].init_process_group("gloo")
        job()
        if ranks > 1:
            sys.modules["torch.distributed"].barrier()

    processes = [_fork.Process(target=start, args=[rank]) for rank in range(ranks)]
    for process in processes:
        process.start()
    first = None
    while running := [process for process in processes if process.exitcode is None]:
        if any(process.exitcode for process in processes):
            first = first or [process.exitcode for process in processes]
            for process in running:
                process.kill()
        multiprocessing.connection.wait([process.sentinel for process in running], 1)
    codes = first or [process.exitcode for process in processes]
    assert -signal.SIGKILL in codes or not any(codes), codes
    return any(codes)


def kill_points(folder, job, ranks=1, stride=1):
    """Yield after each kill of `job(arm)`, and once more after it has run to its end.

    The changes that any rank makes to `folder` are counted from its call of `arm`. Each run starts from the same files.
    """
    syscalls.fsync = lambda fd: None  # A kill loses nothing that was written, and syncs are most of the time.
    before = shutil.copytree(folder, Path(folder).parent / "before-the-kill", symlinks=True, dirs_exist_ok=True)
    for fatal in itertools.count(1, stride):
        changes = _fork.Array("q", 2)  # Their number, and a hash of the folder as it was before the last one.

        def watch(event, args, fatal=fatal, changes=changes):
            reads = event == "open" and not args[2] & os.O_CREAT
            if event in _CHANGES and not reads and str(folder) in str(args[:2]):
                with changes.get_lock():
                    if changes[1] != (now := hash(_listing(folder))):
                        changes[:] = changes[0] + 1, now
                    is_fatal = changes[0] >= fatal
                if is_fatal:
                    kill_self()

        killed = launch(lambda watch=watch: job(lambda: sys.addaudithook(watch)), ranks)
        yield killed
        if not killed:
            assert fatal > 3, "The job changed too little for this to be a test."
            shutil.rmtree(before)
            return
        for path in Path(folder).iterdir():
            shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
        shutil.copytree(before, folder, symlinks=True, dirs_exist_ok=True)


def _listing(folder):
    """What matters to a kill: each name, and which file it leads to. The order of deletions in one folder does not."""
    names = []
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if name != "previous"]
        with contextlib.suppress(FileNotFoundError):
            names += [(parent, name, os.lstat(os.path.join(parent, name)).st_ino) for name in (*folders, *files)]
    return frozenset(names)


def visible_files(folder):
    """The files that a script would find, which leaves out torchward's hidden ones."""
    files = files_in(folder).items()
    return {name: data for name, data in files if ".torchward-" not in name and ".set-aside" not in name}


def recover(*folders):
    """Do what `run` does after a kill."""
    return recovery.recover(map(str, folders))


def rescue_command(finding):
    [command] = [fix["command"] for fix in finding["fixes"] if "rescued copy" in fix["text"]]
    return command
